// Lists the models with their sources, downloads and disk, and removes one.

import { modelBadge, progressGauge } from "../overview/models.js";
import { requestJson } from "../shared/api.js";
import { confirmed } from "../shared/dialogs.js";
import { badge, byId, el, emptyRow, focusIsWithin, notice, onClick, patch, smallButton } from "../shared/dom.js";
import { bytes, facts, moment } from "../shared/format.js";
import { summary } from "../shared/parts.js";
import { poll } from "../shared/poll.js";
import { showFailure, showSuccess } from "../shared/toast.js";
import { addForm } from "./add.js";

const ORIGINS = { config: "named in the config", starter: "the starter model", cache: "no model uses these files" };

/** `onChange` is called once a model was added or removed, and `chatWith` with the first of one's own. Returns what takes each status. */
export function library(signal, onChange, chatWith) {
  const list = byId("library");
  let [entries, served, seen] = [null, new Map(), ""];
  let awaited = null; // the model whose row, with its progress, is yet to be brought into view

  function draw() {
    if (!entries) return;
    patch(list, entries.length ? entries.map((entry) => row(entry, served.get(entry.name))) : emptyRow("None yet."));
    byId("welcome").hidden = !isBare(entries);
    const added = [...list.children].find(({ dataset }) => dataset.key === awaited);
    if (!added) return;
    if (document.activeElement === list) added.scrollIntoView({ block: "center" });
    awaited = null;
  }

  function onData({ models, free }) {
    entries = models;
    patch(byId("library-note"), `${bytes(free)} of disk free`);
    draw();
  }

  async function remove({ dataset: { remove: name } }) {
    const { frees } = entries.find((entry) => entry.name === name);
    const disk = frees ? `That frees ${bytes(frees)} of disk.` : "That frees no disk.";
    if (!(await confirmed(`Remove ${name}?`, disk, "Remove"))) return;
    try {
      const { freed } = await requestJson(`admin/models/${encodeURIComponent(name)}`, { method: "DELETE", signal });
      showSuccess(`${name} was removed, which freed ${bytes(freed)}`);
      if (focusIsWithin(list)) list.focus();
    } catch (error) {
      if (!signal.aborted) showFailure(`Could not remove ${name}`, error.message, ({ models }) => models.every((each) => each.name !== name));
    }
    changed();
  }

  function changed() {
    refresh();
    onChange();
  }

  const onError = (error) => error.status && patch(list, emptyRow(error.message));
  // On every view, for the sake of the welcome.
  const refresh = poll(() => "admin/models", { everyMs: 60_000, signal, onData, onError });
  onClick("[data-remove]", signal, remove);
  addForm(signal, (name) => {
    showSuccess(`${name} was added`);
    if (entries && isBare(entries.filter((entry) => entry.name !== name))) chatWith(name);
    if (focusIsWithin()) list.focus();
    awaited = name;
    changed();
  });

  return ({ models }) => {
    served = new Map(models.map((model) => [model.name, model]));
    // The listing reads the disk, so it is asked for when something has changed, and progress comes from the status.
    const now = JSON.stringify(models.map(({ name, progress, card }) => [name, progress?.stage, Boolean(card)]));
    if (seen && now !== seen) refresh();
    seen = now;
    draw();
  };
}

const isBare = (entries) => entries.every(({ origin }) => origin === "starter" || origin === "cache");

function row({ name, source, origin, bytes: size, last_used: used, removable }, model) {
  const detail = facts(source !== name && source, size && bytes(size), ORIGINS[origin], used && `last used ${moment(new Date(used * 1000))}`);
  const chats = model && !model.progress && !model.error && (model.kind ?? "chat") === "chat";
  const buttons = [
    chats && el("a", { href: "#chat", "aria-label": `Chat with ${name}`, "data-chat": name, "data-key": "chat" }, "Chat"),
    model?.error && smallButton("Try again", { "aria-label": `Try ${name} again`, "data-action": "load", "data-model": name }),
    origin === "cache" && smallButton("Serve", { "aria-label": `Serve ${name}`, "data-source": source }),
    removable && smallButton("Remove", { "aria-label": `Remove ${name}`, "data-remove": name }),
  ];
  return el(
    "li",
    { class: "entry", "data-key": name },
    summary(name, model ? modelBadge(model) : badge("idle", "not served"), detail),
    el("div", { class: "row" }, buttons),
    model?.progress && progressGauge(model.progress),
    model?.error && notice("bad", "It does not load", el("pre", {}, model.error)),
  );
}
