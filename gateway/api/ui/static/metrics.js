// Reads Prometheus's text format, and turns two scrapes into rates and percentiles over all models.

const SAMPLE = /^llama_gateway_(\w+)(?:\{(.*)\})? (\S+)$/;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/g;
// Any other route, such as this page's own polls, would drown the traffic of the models.
const OWN_API = "gateway";

export function readScrape(text) {
  const scrape = { started: 0, tokens: 0, served: 0, failed: 0, firstToken: new Map(), duration: new Map() };
  const histograms = new Map([
    ["time_to_first_token_seconds_bucket", scrape.firstToken],
    ["request_duration_seconds_bucket", scrape.duration],
  ]);
  for (const line of text.split("\n")) {
    const [, name, labels, number] = SAMPLE.exec(line) ?? [];
    const value = Number(number);
    if (name === "process_start_time_seconds") {
      scrape.started = value;
    } else if (name === "generated_tokens_total") {
      scrape.tokens += value;
    } else if (name === "requests_total") {
      const { api, code } = readLabels(labels);
      if (api !== OWN_API && code !== "client_closed") scrape[code === "ok" ? "served" : "failed"] += value;
    } else if (histograms.has(name)) {
      const buckets = histograms.get(name);
      const bound = Number(readLabels(labels).le.replace("Inf", "Infinity"));
      buckets.set(bound, (buckets.get(bound) ?? 0) + value);
    }
  }
  return scrape;
}

/** Whether `after` counts on from `before`. A restart, or another replica behind one address, does not. */
export function follows(before, after) {
  return after.started === before.started && ["tokens", "served", "failed"].every((n) => after[n] >= before[n]);
}

export function between(before, after, seconds) {
  const perSecond = (name) => (after[name] - before[name]) / seconds;
  const percentile = (name, share) => quantile(share, before[name], after[name]);
  return {
    tokens: perSecond("tokens"),
    served: perSecond("served"),
    failed: perSecond("failed"),
    firstToken50: percentile("firstToken", 0.5),
    firstToken95: percentile("firstToken", 0.95),
    duration50: percentile("duration", 0.5),
    duration95: percentile("duration", 0.95),
  };
}

/** Interpolates inside a bucket, as `histogram_quantile` does. Null if nothing was observed. */
function quantile(share, before, after) {
  const gained = (bound) => (after.get(bound) ?? 0) - (before.get(bound) ?? 0);
  const rank = share * gained(Infinity);
  if (!rank) return null;
  let [floor, below] = [0, 0];
  for (const bound of [...after.keys()].filter(Number.isFinite).sort((a, b) => a - b)) {
    if (gained(bound) >= rank) return floor + ((bound - floor) * (rank - below)) / (gained(bound) - below);
    [floor, below] = [bound, gained(bound)];
  }
  return floor;
}

function readLabels(text) {
  return Object.fromEntries([...text.matchAll(LABEL)].map(([, name, value]) => [name, value]));
}
