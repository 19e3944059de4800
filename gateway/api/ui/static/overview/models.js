// Shows the models with their variants, replicas, slots and queues, and an admin's buttons.

import { badge, byId, el, emptyRow, notice, patch } from "../shared/dom.js";
import { about, bytes, count, facts, percent, rate, rough, sum, whole, words } from "../shared/format.js";
import { logButton } from "./logs.js";
import { bar, gauge, pips, summary, toneOf, troubledFirst } from "../shared/parts.js";

export function showModels({ models, caller }, pending) {
  // A variant stands under its base, unless this key may not use that.
  const names = new Set(models.map(({ name }) => name));
  const under = Map.groupBy(models, ({ base }) => (names.has(base) ? base : null));
  const listed = under.get(null) ?? [];
  const total = (field) => whole(sum(listed.map((model) => model[field])));
  const totals = facts(
    `${total("loaded")} of ${whole(listed.length)} loaded`,
    `${total("busy")} of ${total("slots")} slots busy`,
    `${total("queued")} queued`,
  );
  const row = (model) => modelRow(model, under.get(model.name) ?? [], caller.admin && buttons(model, pending.has(model.name)));
  patch(byId("totals"), totals);
  patch(byId("models"), listed.length ? listed.map(row) : emptyRow("No models are on offer."));
}

function modelRow(model, variants, controls) {
  const { card, replicas, progress, speeds } = model;
  const detail = facts(
    model.kind,
    model.vision && "vision",
    card && `${rough(card.parameters)} ${card.quantization}`,
    model.context && `${whole(model.context)} tokens`,
    model.engine && `engine ${model.engine}`,
    model.speculation && `speculation ${model.speculation}`,
    speeds.reading && `reads ${rate(speeds.reading)} tok/s`,
    speeds.writing && `writes ${rate(speeds.writing)} tok/s`,
    model.pinned && "pinned",
    otherNames(model),
    model.expires_in && !model.busy && `unloads in ${about(model.expires_in)}`,
  );
  const part = (key, tag, attributes, ...children) => el(tag, { "data-key": key, ...attributes }, ...children);
  return el(
    "li",
    { class: "model", "data-key": model.name },
    summary(model.name, modelBadge(model), detail),
    slotsGauge(model),
    part("buttons", "div", { class: "row buttons" }, controls),
    progress && part("progress", "div", { class: "progress" }, progressGauge(progress)),
    variants.length && part("variants", "ul", { class: "chips", "aria-label": "Variants" }, variants.map(variantChip)),
    replicas.length && part("replicas", "ul", { class: "chips", "aria-label": "Replicas" }, troubledFirst(replicas, replicaChip)),
    model.change_error && part("refused", "div", {}, notice("bad", "A change was refused, so it runs as before", el("pre", {}, model.change_error))),
    model.cache_note && part("cache", "p", { class: "notice idle" }, `Prompt cache: ${model.cache_note}`),
    model.error && part("error", "div", {}, notice("bad", model.loaded ? "A replica does not load" : "It does not load", el("pre", {}, model.error))),
  );
}

function otherNames({ aliases, fallback }) {
  return facts(aliases.length && `also ${aliases.join(", ")}`, fallback.length && `falls back to ${fallback.join(", ")}`);
}

export function modelBadge({ loaded, changing, error, progress, replicas }) {
  if (changing) return badge("warn", "trying a change");
  if (loaded) return badge("good", "loaded");
  if (error) return badge("bad", "failing");
  if (progress) return badge("warn", progress.stage === "download" ? "downloading" : "loading");
  return replicas.some(({ state }) => state === "draining") ? badge("warn", "unloading") : badge("idle", "not loaded");
}

function slotsGauge({ busy, slots, queued }) {
  const waiting = queued && el("b", { class: "queue" }, `${slots ? " · " : ""}${whole(queued)} queued`);
  return gauge([slots && `${busy} of ${count(slots, "slot")} busy`, waiting], slots && pips(busy, slots));
}

export function progressGauge({ stage, label, done, total }) {
  const download = total && `${bytes(done)} of ${bytes(total)}, ${percent(done, total)}`;
  const load = facts(`Loading${done >= 1 ? ` for ${about(done)}` : ""}`, total >= 1 && `it took ${about(total)} last time`);
  // A bar that is full would say that the load is over.
  const shape = total ? bar([[Math.min(done / total, 0.98), "accent"]], 1) : el("div", { class: "bar unknown" });
  return gauge(stage === "download" ? facts(label, download) : load, shape);
}

function buttons({ name, loaded, progress, error, replicas }, waiting) {
  const button = (action, label) => {
    const attributes = { type: "button", class: "small", "aria-label": `${label} ${name}`, "aria-disabled": waiting };
    return el("button", { ...attributes, "data-key": action === "restart" ? action : "toggle", "data-action": action, "data-model": name }, label);
  };
  const hasLog = loaded || error || progress?.stage === "load" || replicas.some(({ restarts }) => restarts);
  return [
    hasLog && logButton(name),
    loaded && button("restart", "Restart"),
    loaded ? button("unload", "Unload") : button("load", "Load"),
  ];
}

function variantChip(variant) {
  return el("li", { class: "second", "data-key": variant.name }, el("b", {}, "variant"), ` ${facts(variant.name, otherNames(variant))}`);
}

function replicaChip(replica) {
  const holders = Object.entries(replica.holders).map(([key, slots]) => (slots > 1 ? `${key} ×${slots}` : key));
  const detail = facts(
    replica.id,
    replica.slots && `${replica.busy}/${replica.slots}${holders.length ? ` held by ${holders.join(", ")}` : ""}`,
    replica.pid && `pid ${replica.pid}`,
    Object.entries(replica.memory).map(([device, size]) => `${device} ${bytes(size)}`).join(" + "),
    replica.spilled && `on the CPU: ${replica.spilled}`,
    replica.restarts && count(replica.restarts, "restart"),
  );
  return el("li", { class: toneOf(replica), "data-key": replica.id }, el("b", {}, words(replica.state)), ` ${detail}`);
}
