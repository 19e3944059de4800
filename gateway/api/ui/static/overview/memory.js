// Shows each device's memory, by model.

import { el, showList } from "../shared/dom.js";
import { bytes, facts, sum } from "../shared/format.js";
import { bar, swatch } from "../shared/parts.js";

const HOST = "CPU"; // whose memory holds the prompt cache too
const TONES = ["accent", "second", "third", "fourth", "fifth"];

export function showMemory({ devices, models, caller }) {
  const resident = models.filter(({ replicas }) => replicas.some(({ memory }) => Object.keys(memory).length));
  const rest = ({ name }) => [name === HOST && "cached prompts", caller.admin ? "being freed" : "other models"].filter(Boolean).join(" or ");
  showList("devices", devices.map((device) => deviceRow(device, resident, rest(device))));
}

function deviceRow({ name, description, total, usable, reserved }, models, restName) {
  // By place among all resident models, so that one which is split has one colour on every device.
  const shares = models.map((model, place) => ({
    owner: model.name,
    size: sum(model.replicas.map(({ memory }) => memory[name] ?? 0)),
    tone: TONES[place % TONES.length],
  }));
  const rest = { owner: restName, size: reserved - sum(shares.map(({ size }) => size)), tone: "idle" };
  const parts = [...shares, rest].filter(({ size }) => size > 0);
  return el(
    "li",
    { class: "stack", "data-key": name },
    el("p", { class: "title" }, el("strong", {}, name), el("span", { class: "detail end" }, `${bytes(reserved)} reserved of ${bytes(usable)} usable`)),
    bar(parts.map(({ size, tone }) => [size, tone]), Math.max(usable, reserved)),
    el("p", { class: "legend" }, parts.map(({ owner, size, tone }) => swatch(tone, owner, " ", el("b", {}, bytes(size))))),
    el("p", { class: "detail" }, facts(description, `${bytes(total)} in all`)),
  );
}
