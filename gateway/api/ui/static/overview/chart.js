// A small chart under its readings. While the pointer is over any chart, all read the step under it.

import { el, patch } from "../shared/dom.js";
import { duration } from "../shared/format.js";

const HEIGHT = 104;
const MINUTES = [1, 2, 5, 10, 15, 30].map((minutes) => minutes * 60);
const CLOCK = new Intl.DateTimeFormat(undefined, { hour: "numeric", minute: "2-digit" });

/** Each of `series` names a `field` that both the history and its steps have. Returns what draws a history. */
export function chart(parent, { title, format, series, caption, sparse, whole }, signal) {
  const [readings, when, frame] = [el("div", { class: "readings" }), el("p", { class: "detail" }), el("div", { "aria-hidden": true })];
  const heading = el("div", { class: "row spread" }, el("h3", {}, title), when);
  parent.append(el("article", { class: "card chart", "aria-label": title }, heading, readings, frame));
  let history;

  function read({ cursor }) {
    if (!history) return;
    const step = cursor.left >= 0 && history.steps[cursor.idx];
    patch(when, step ? new Date(step.time * 1000).toLocaleTimeString() : (caption ?? `last ${duration(history.span)}`));
    const reading = ({ field, label, tone }) => {
      const value = (step || history)[field];
      return el("p", { class: tone }, el("b", {}, value === null ? "–" : format(value)), " ", el("span", {}, label));
    };
    patch(readings, series.map(reading));
  }

  const axis = { stroke: () => colour("muted"), font: `10px ${getComputedStyle(frame).fontFamily}`, ticks: { show: false }, gap: 4 };
  const layers = series.toReversed();
  const plot = new uPlot(
    {
      width: frame.clientWidth,
      height: HEIGHT,
      padding: [8, 4, 0, 0],
      legend: { show: false },
      cursor: { y: false, sync: { key: "traffic" }, drag: { x: false }, points: { show: false } },
      hooks: { setCursor: [read] },
      scales: { y: { range: (_, least, most) => [0, roundUp(Math.max(most, whole ? 2 : 0))] } },
      axes: [
        { ...axis, size: 18, space: 70, incrs: MINUTES, grid: { show: false }, values: (_, times) => times.map((time) => CLOCK.format(time * 1000)) },
        {
          ...axis,
          size: sparse ? 44 : 26,
          grid: { stroke: () => colour("line"), width: 1 },
          splits: (_, __, least, most) => [0, most / 2, most],
          values: (_, values) => values.map((value) => (value ? format(value).replace(/(min) (\d+) s/, "$1\n$2 s") : "0")),
        },
      ],
      series: [{}, ...layers.map(({ tone }) => line(tone, sparse))],
    },
    [[], ...layers.map(() => [])],
    frame,
  );
  const resizing = new ResizeObserver(() => frame.clientWidth && plot.setSize({ width: frame.clientWidth, height: HEIGHT }));
  resizing.observe(frame);
  signal.addEventListener("abort", () => {
    resizing.disconnect();
    plot.destroy();
  });

  return (latest) => {
    history = latest;
    plot.batch(() => {
      plot.setData(["time", ...layers.map(({ field }) => field)].map((field) => history.steps.map((step) => step[field])));
      plot.setScale("x", { min: history.time - history.span, max: history.time });
    });
    read(plot);
  };
}

/** A latency is measured only where a request ended, so a lone one needs a dot. */
function line(tone, sparse) {
  const stroke = () => colour(tone);
  const fill = sparse ? undefined : () => colour(tone).replace(")", ", 0.1)");
  return { stroke, fill, width: 1.5, points: { show: Boolean(sparse), size: 3, width: 0, fill: stroke } };
}

/** A canvas knows neither variables nor `light-dark()`, so an element resolves them. */
function colour(name) {
  document.head.style.color = `var(--${name})`;
  return getComputedStyle(document.head).color;
}

/** The next of 2, 4, 6, 10, 20 and so on, so that the scale seldom moves and its half is round. */
function roundUp(value) {
  if (!value) return 1;
  const decade = 10 ** Math.floor(Math.log10(value));
  return decade * [1, 2, 4, 6, 10].find((step) => step * decade >= value);
}
