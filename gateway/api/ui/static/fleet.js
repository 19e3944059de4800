// Shows the models with their replicas, slots and queues, a node's devices, and a front's nodes.

import { badge, byId, el, notice, patch, svg } from "./dom.js";
import { bytes, count, duration, facts, rough, whole, words } from "./format.js";

const TONES = { ready: "good", starting: "warn", draining: "warn", failed: "bad", backing_off: "bad" };
const MOST_SHOWN = 16; // replicas of a model, or nodes; a front may know a thousand
const MOST_PIPS = 16;

export function showFleet({ models, devices, nodes }) {
  const total = (field) => whole(sum(models.map((model) => model[field])));
  const totals = facts(
    `${total("loaded")} of ${whole(models.length)} loaded`,
    `${total("busy")} of ${total("slots")} slots busy`,
    `${total("queued")} queued`,
  );
  patch(byId("totals"), totals);
  patch(byId("models"), models.length ? models.map(modelRow) : el("li", { class: "muted" }, "No models are on offer."));
  showList("devices", devices.map(deviceRow));
  showList("nodes", troubledFirst(nodes, nodeRow));
  const ready = nodes.filter((node) => node.state === "ready");
  patch(byId("node-totals"), `${whole(ready.length)} of ${whole(nodes.length)} ready`);
}

function showList(id, rows) {
  patch(byId(id), rows);
  byId(id).closest("section").hidden = !rows.length;
}

function modelRow(model) {
  const { card, replicas } = model;
  const inUse = model.slots || model.queued;
  const detail = facts(
    model.kind,
    model.vision && "vision",
    card && `${rough(card.parameters)} ${card.quantization}`,
    model.context && `${whole(model.context)} tokens`,
    model.aliases.length && `also ${model.aliases.join(", ")}`,
    model.expires_in && !model.busy && `unloads in ${duration(model.expires_in)}`,
  );
  return el(
    "li",
    { class: "model", "data-key": model.name },
    summary(model.name, modelBadge(model), detail),
    model.slots ? gauge(model.busy, model.slots, `${model.busy} of ${count(model.slots, "slot")} busy`) : el("div"),
    el("p", { class: `queue ${model.queued ? "warn" : "muted"}` }, inUse && `${whole(model.queued)} queued`),
    replicas.length && el("ul", { class: "replicas", "aria-label": "Replicas" }, troubledFirst(replicas, replicaChip)),
    model.error && notice("bad", "It does not load", el("pre", {}, model.error)),
  );
}

function modelBadge({ loaded, error, replicas }) {
  if (loaded) return badge("good", "loaded");
  if (replicas.some((replica) => replica.state === "starting")) return badge("warn", "loading");
  return error ? badge("bad", "failing") : badge("idle", "not loaded");
}

function replicaChip(replica) {
  const memory = sum(Object.values(replica.memory));
  const detail = facts(
    replica.id,
    replica.slots && `${replica.busy}/${replica.slots}`,
    replica.pid && `pid ${replica.pid}`,
    memory && bytes(memory),
    replica.restarts && count(replica.restarts, "restart"),
  );
  return el("li", { class: toneOf(replica), "data-key": replica.id }, el("b", {}, words(replica.state)), ` ${detail}`);
}

function deviceRow({ name, description, total, usable, reserved }) {
  return el(
    "li",
    { class: "device", "data-key": name },
    summary(name, null, facts(description, `${bytes(total)} in all`)),
    gauge(reserved, usable, `${bytes(reserved)} reserved of ${bytes(usable)} usable`),
  );
}

function nodeRow(node) {
  const state = badge(toneOf(node), words(node.state));
  return el("li", { "data-key": node.url }, summary(node.url, state, `${count(node.busy, "request")} in flight`));
}

function summary(name, state, detail) {
  const title = el("p", { class: "title" }, el("strong", {}, name), state);
  return el("div", {}, title, el("p", { class: "detail" }, detail));
}

/** A pip for each of a few things, or one bar for many. */
function gauge(taken, all, label) {
  const rect = (x, width, full) => svg("rect", { x, width, height: 1, class: full ? "taken" : "" });
  const few = all <= MOST_PIPS;
  const shapes = few
    ? Array.from({ length: all }, (_, place) => rect(place, place === all - 1 ? 1 : 1 - all / 60, place < taken))
    : [rect(0, 1, false), rect(0, taken / all, true)];
  const frame = { viewBox: `0 0 ${few ? all : 1} 1`, preserveAspectRatio: "none", "aria-hidden": true };
  return el("div", { class: "gauge" }, el("p", {}, label), svg("svg", frame, shapes));
}

/** Rows for all of a short list. A long one is cut, keeping those that are not ready. */
function troubledFirst(members, row) {
  if (members.length <= MOST_SHOWN) return members.map(row);
  const sorted = members.toSorted((a, b) => (a.state === "ready") - (b.state === "ready"));
  const rest = el("li", { class: "muted" }, `and ${whole(members.length - MOST_SHOWN)} more`);
  return [...sorted.slice(0, MOST_SHOWN).map(row), rest];
}

const toneOf = ({ state }) => TONES[state] ?? "idle";
const sum = (values) => values.reduce((total, value) => total + value, 0);
