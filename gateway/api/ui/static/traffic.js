// Scrapes /metrics, and keeps the short history that the charts show.

import { chart, SPAN } from "./chart.js";
import { byId, el, notice, patch } from "./dom.js";
import { duration, rate } from "./format.js";
import { between, follows, readScrape } from "./metrics.js";
import { isRefusal, poll } from "./poll.js";

// Tokens are counted when their request ends, so a shorter window shows only spikes.
const WINDOW = 15;

const percentiles = (name) => [
  { field: `${name}50`, label: "median", tone: "accent" },
  { field: `${name}95`, label: "p95", tone: "second" },
];
const CHARTS = [
  { title: "Tokens per second", format: rate, series: [{ field: "tokens", label: "generated", tone: "accent" }] },
  {
    title: "Requests per second",
    format: rate,
    series: [
      { field: "served", label: "served", tone: "accent" },
      { field: "failed", label: "errors", tone: "bad" },
    ],
  },
  { title: "Time to first token", format: duration, series: percentiles("firstToken") },
  { title: "Request duration", format: duration, series: percentiles("duration") },
];

export function watchTraffic(signal) {
  let scrapes = [];
  let points = [];
  const draw = (now) => patch(byId("traffic"), CHARTS.map((each) => chart(each, points, now)));

  function onText(text) {
    const scrape = { ...readScrape(text), at: Date.now() / 1000 };
    const last = scrapes.at(-1);
    if (last && !(scrape.at > last.at && follows(last, scrape))) scrapes = [];
    while (scrapes[1]?.at <= scrape.at - WINDOW) scrapes.shift();
    const [first] = scrapes;
    scrapes.push(scrape);
    points = points.filter((point) => point.at >= scrape.at - SPAN);
    points.push({ at: scrape.at, ...(first && between(first, scrape, scrape.at - first.at)) });
    draw(scrape.at);
  }

  function onError(error) {
    const title = isRefusal(error) ? "No charts: this caller may not read /metrics" : "No charts: /metrics failed";
    patch(byId("traffic"), notice("warn", title, el("p", {}, error.message)));
  }

  draw(0);
  return poll("metrics", { everyMs: 2000, signal, onText, onError });
}
