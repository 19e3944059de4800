// The conversation: sending, stopping, retrying and editing. It outlives a reload of the tab.

import { addRecord, newAnswer, write } from "../answer/stream.js";
import { showExport } from "../export/dialog.js";
import { storedJson } from "../shared/api.js";
import { copy } from "../shared/dialogs.js";
import { byId, emptyRow, onClick, patch, perFrame } from "../shared/dom.js";
import { modelPicker } from "../shared/picker.js";
import { attachments } from "./images.js";
import { showMarkdown } from "./markdown.js";
import { messagesOf } from "./messages.js";
import { settings } from "./settings.js";
import { turnRow } from "./turn.js";

const NEAR_END = 40; // pixels within which the list follows a growing answer
const ENDINGS = { ended: "The answer has ended.", stopped: "The answer was stopped.", failed: "The request failed." };
const [kept, unsent] = ["chat 1", "message 1"].map(storedJson);

/** `constraintOf` gives the playground's draft of a kind. */
export function chat(constraintOf) {
  const [view, list, form, box, button] = ["chat", "turns", "composer", "message", "send"].map(byId);
  const [picker, options, images] = [modelPicker("chat-model"), settings(constraintOf), attachments()];
  let turns = kept.get() ?? [];
  let writing = null;
  let editing = null;

  function draw() {
    const height = list.scrollHeight;
    const follows = height - list.scrollTop - list.clientHeight < NEAR_END;
    const { progress, vision } = picker.chosen() ?? {};
    const rows = turns.map((turn, place) => turnRow(turn, place, { last: turn === turns.at(-1), busy: Boolean(writing), editing: turn === editing, progress }));
    patch(list, rows.length ? rows : emptyRow("Say something. The conversation is kept in this tab only."));
    for (const part of list.querySelectorAll(".markdown")) showMarkdown(part, turns[part.parentNode.dataset.place].text);
    patch(button, writing ? "Stop" : "Send");
    byId("attach").hidden = !vision;
    if (follows && list.scrollHeight !== height) scrollToEnd();
  }

  function scrollToEnd() {
    list.scrollTop = list.scrollHeight;
    if (writing || form.contains(document.activeElement)) form.scrollIntoView({ block: "nearest" });
  }

  /** An answer's messages are the turns before it, so they are not kept with it. */
  function requestOf(answer) {
    const { system, fields, constraint } = answer.asked;
    return { constraint, fields: { model: fields.model, messages: messagesOf(system, turns.slice(0, turns.indexOf(answer))), ...fields } };
  }

  function save() {
    // A reload ends an answer that is running.
    const ended = turns.map((turn) => (turn.state === "running" ? { ...turn, state: "stopped" } : turn));
    if (!turns.length) kept.clear();
    else if (!kept.set(ended)) kept.set(ended.map((turn) => (turn.images?.length ? { ...turn, images: [], lostImages: true } : turn)));
    if (box.value) unsent.set(box.value);
    else unsent.clear();
  }

  /** Makes `history` the conversation, and asks for the next answer. */
  async function ask(history) {
    const fields = { model: picker.chosen()?.name, ...options.samplers() };
    const answer = { role: "assistant", ...newAnswer({ system: options.system(), fields, constraint: options.constraint() }) };
    [turns, editing, writing] = [[...history, answer], null, new AbortController()];
    patch(byId("chat-status"));
    box.focus({ preventScroll: true });
    draw();
    scrollToEnd();
    await write(answer, requestOf(answer), writing.signal, perFrame(draw));
    await addRecord(answer, () => turns.includes(answer), draw);
    writing = null;
    draw();
    save();
    patch(byId("chat-status"), turns.includes(answer) && ENDINGS[answer.state]);
    if (document.activeElement === box && !box.value) list.querySelector("[name=result]")?.focus();
  }

  const askIfReady = (history) => !writing && options.areValid() && ask(history);

  function send() {
    if (!box.value.trim() && !images.get().length) return;
    if (!askIfReady([...turns, { role: "user", text: box.value, images: images.get() }])) return;
    box.value = "";
    images.clear();
  }

  function edit(turn, place) {
    editing = turn;
    draw();
    const control = list.children[place].querySelector(turn ? "textarea" : "[data-do=edit]");
    control?.focus();
    if (turn) control.selectionStart = control.value.length;
  }

  function clear() {
    writing?.abort();
    [turns, editing] = [[], null];
    save();
    draw();
  }

  const actions = {
    edit,
    cancel: (_, place) => edit(null, place),
    copy: (answer, _, control) => copy(control, answer.text),
    retry: (_, place) => askIfReady(turns.slice(0, place)),
    export: (answer) => showExport(requestOf(answer)),
    thought: (answer, _, summary) => (answer.showsThought = !summary.parentNode.open),
    results(answer, _, fields) {
      const results = new FormData(fields).getAll("result");
      askIfReady([...turns, ...answer.calls.map((call, place) => ({ role: "tool", call, text: results[place] }))]);
    },
    save(turn, place, { elements: { text } }) {
      if (turn.role === "assistant") {
        turn.text = text.value;
        save();
        return edit(null, place);
      }
      // The results of an answer's other calls stay.
      const end = turns.findIndex(({ role }, at) => at > place && role !== "tool");
      askIfReady(turns.with(place, { ...turn, text: text.value }).slice(0, end < 0 ? undefined : end));
    },
  };

  function act(control, name = control.dataset.do) {
    if (control.ariaDisabled === "true") return;
    const place = Number(control.closest(".turn").dataset.place);
    actions[name](turns[place], place, control);
  }

  onClick("#turns :is(button, summary)[data-do]", undefined, act);
  view.addEventListener("submit", (event) => {
    event.preventDefault();
    if (event.target === form) send();
    else if (list.contains(event.target)) act(event.target);
  });
  view.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (key === "Escape" && target.name === "text") act(target, "cancel");
    else if (key === "Escape") writing?.abort();
    if (!sendsForm(event) || !target.matches("#message, #turns textarea")) return;
    event.preventDefault();
    target.form.requestSubmit();
  });
  button.addEventListener("click", (event) => {
    if (writing) event.preventDefault();
    if (event.detail < 2) writing?.abort();
  });
  byId("new-chat").addEventListener("click", () => {
    clear();
    box.focus();
  });
  byId("chat-model").addEventListener("change", draw);
  onClick("[data-chat]", undefined, ({ dataset }) => picker.choose(dataset.chat));
  box.value = unsent.get() ?? "";
  window.addEventListener("pagehide", save);
  window.addEventListener("hashchange", () => requestAnimationFrame(draw));

  return {
    choose: picker.choose,
    offerModels(models) {
      picker.offer(models);
      if (!view.hidden) draw();
    },
    /** For another key. Whoever has theirs forgotten may be handing the tab over, so the conversation goes too. */
    reset(forget) {
      writing?.abort();
      if (!forget) return;
      form.reset();
      clear();
      images.clear();
      for (const each of [picker, options]) each.forget();
    },
  };
}

/** Enter sends, and with Shift makes a new line. A touch screen has no Shift, so there only the button sends. */
function sendsForm({ key, shiftKey, isComposing }) {
  return key === "Enter" && !shiftKey && !isComposing && !matchMedia("(pointer: coarse)").matches;
}
