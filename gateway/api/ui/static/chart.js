// A small line chart under its latest readings.

import { el, svg } from "./dom.js";

export const SPAN = 120; // seconds across
const HEIGHT = 100;

/** A point has `at`, in seconds, and a value for each `field` of `series` that was measured then. */
export function chart({ title, format, series }, points, now) {
  const top = roundUp(Math.max(0, ...series.flatMap(({ field }) => points.map((point) => point[field] ?? 0))));
  const place = (point, field) => [SPAN - (now - point.at), HEIGHT * (1 - point[field] / top)];
  const shapes = series.toReversed().map(({ field, tone }) => {
    const lines = unbroken(points, field).map((run) => run.map((point) => place(point, field)));
    return svg(
      "g",
      { class: tone },
      svg("path", { class: "area", d: lines.map(area).join("") }),
      svg("path", { class: "line", d: lines.map(line).join("") }),
    );
  });
  const readings = series.map(({ field, label, tone }) => {
    const value = points.at(-1)?.[field];
    return el("p", { class: tone }, el("b", {}, Number.isFinite(value) ? format(value) : "–"), " ", el("span", {}, label));
  });
  const rules = svg("path", { class: "rule", d: [0, HEIGHT / 2, HEIGHT].map((y) => `M0,${y}H${SPAN}`).join("") });
  const frame = { viewBox: `0 0 ${SPAN} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
  return el(
    "article",
    { class: "card chart", "data-key": title, "aria-label": title },
    el("h2", {}, title),
    el("div", { class: "readings" }, readings),
    scale(format(top), ""),
    svg("svg", frame, rules, shapes),
    scale(`${SPAN / 60} min ago`, "now"),
  );
}

function scale(left, right) {
  return el("p", { class: "scale", "aria-hidden": true }, el("span", {}, left), el("span", {}, right));
}

/** The runs of points that have a value: where nothing was measured, the line has a gap. */
function unbroken(points, field) {
  const runs = [[]];
  for (const point of points) {
    if (Number.isFinite(point[field])) runs.at(-1).push(point);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

// The closing `h0` makes a lone point a dot.
const line = (run) => `M${run.map(([x, y]) => `${x.toFixed(1)},${y.toFixed(1)}`).join("L")}h0`;
const area = (run) => `${line(run)}V${HEIGHT}H${run[0][0].toFixed(1)}Z`;

/** The next of 1, 2, 5, 10, 20 and so on, so that the scale seldom moves. */
function roundUp(value) {
  if (!value) return 1;
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 5, 10].find((step) => step * decade >= value);
}
