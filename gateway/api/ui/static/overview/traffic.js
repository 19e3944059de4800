// Draws the history that the gateway keeps.

import { showReuse } from "./cache.js";
import { chart } from "./chart.js";
import { byId, el, notice, patch } from "../shared/dom.js";
import { duration, rate, rough } from "../shared/format.js";
import { poll } from "../shared/poll.js";

const latency = (title, name) => ({
  title,
  format: duration,
  sparse: true,
  series: [
    { field: `${name}_p50`, label: "median", tone: "accent" },
    { field: `${name}_p95`, label: "p95", tone: "second" },
  ],
});
const CHARTS = [
  { title: "Tokens per second", caption: "now", format: rate, series: [{ field: "tokens_per_second", label: "generated", tone: "accent" }] },
  {
    title: "Requests ended",
    format: rough,
    whole: true,
    series: [
      { field: "served", label: "served", tone: "accent" },
      { field: "failed", label: "failed", tone: "bad" },
    ],
  },
  latency("Time to first token", "first_token"),
  latency("Request duration", "duration"),
];

export function watchTraffic(caller, signal) {
  const [charts, spans] = ["traffic", "span"].map(byId);
  const span = () => Number(spans.querySelector(":checked").value);
  spans.hidden = !caller.sees_traffic;
  if (!caller.sees_traffic) return patch(charts, notice("idle", "No charts", el("p", {}, "The gateway's traffic is shown to callers with a key.")));

  const draws = CHARTS.map((each) => chart(charts, each, signal));
  function onData(history) {
    for (const step of history.steps) step.tokens_per_second = step.generated_tokens / step.seconds;
    history.span = span();
    for (const draw of draws) draw(history);
    showReuse(history);
    charts.classList.remove("old");
  }
  const onError = () => charts.classList.add("old");
  const refresh = poll(() => `history?seconds=${span()}`, { everyMs: 2500, signal, onData, onError, fills: charts });
  spans.addEventListener("change", refresh, { signal });
}
