// Small pieces that several cards share.

import { el, emptyRow, svg } from "./dom.js";
import { whole } from "./format.js";

const TONES = { ready: "good", starting: "warn", draining: "warn", failed: "bad", backing_off: "bad" };
const MOST_SHOWN = 16; // replicas of a model, or nodes; a front may know a thousand
const MOST_PIPS = 16;

export const toneOf = ({ state }) => TONES[state] ?? "idle";

export function summary(name, state, detail) {
  const title = el("p", { class: "title" }, el("strong", {}, name), state);
  return el("div", {}, title, el("p", { class: "detail" }, detail));
}

/** Parts of `all`, side by side. Each is `[size, tone]`. */
export function bar(parts, all) {
  let start = 0;
  const shapes = parts.map(([size, tone]) => {
    const [x, width] = [start, all > 0 ? size / all : 0];
    start += width;
    return width > 0 && svg("rect", { x: x.toFixed(4), width: width.toFixed(4), height: 1, class: `taken ${tone}` });
  });
  return strip(1, [svg("rect", { width: 1, height: 1 }), ...shapes]);
}

/** A pip for each of a few things, or one bar for many. */
export function pips(taken, all) {
  if (all > MOST_PIPS) return bar([[taken, "accent"]], all);
  const pip = (_, x) => svg("rect", { x, width: x === all - 1 ? 1 : 1 - all / 60, height: 1, class: x < taken ? "taken accent" : "" });
  return strip(all, Array.from({ length: all }, pip));
}

export const gauge = (label, shape) => el("div", { class: "gauge" }, el("p", {}, label), shape);

export const swatch = (tone, ...text) => el("span", { class: `swatch ${tone}` }, ...text);

/** Rows for all of a short list. A long one is cut, keeping those that are not ready. */
export function troubledFirst(members, row) {
  if (members.length <= MOST_SHOWN) return members.map(row);
  const sorted = members.toSorted((a, b) => (a.state === "ready") - (b.state === "ready"));
  return [...sorted.slice(0, MOST_SHOWN).map(row), emptyRow(`and ${whole(members.length - MOST_SHOWN)} more`)];
}

function strip(width, shapes) {
  return svg("svg", { class: "bar", viewBox: `0 0 ${width} 1`, preserveAspectRatio: "none", "aria-hidden": true }, shapes);
}
