// Shows each key's usage, and how much of its budget is gone.

import { badge, byId, el, emptyRow, patch } from "../shared/dom.js";
import { about, count, facts, rough, sum } from "../shared/format.js";
import { bar, gauge } from "../shared/parts.js";
import { poll } from "../shared/poll.js";

const NEARLY = 0.8;
const PERIODS = { minute: "this minute", hour: "this hour", day: "today", month: "this month" };

export function watchUsage(signal) {
  const [list, since] = ["usage", "since"].map(byId);

  function onData({ usage, budgets }) {
    const rows = Map.groupBy(usage, ({ key }) => key);
    const budgetOf = new Map(budgets.map((budget) => [budget.key, budget]));
    const keys = [...new Set([...budgetOf.keys(), ...rows.keys()])].sort();
    const shown = keys.map((key) => usageRow(key, rows.get(key) ?? [], budgetOf.get(key)));
    patch(list, keys.length ? shown : emptyRow("None in these days."));
    patch(byId("key-names"), keys.map((value) => el("option", { value })));
  }

  const onError = (error) => error.status && patch(list, emptyRow(error.message));
  const refresh = poll(() => `usage?since=${since.value}`, { everyMs: 5000, signal, onData, onError, fills: list });
  since.addEventListener("change", refresh, { signal });
}

function usageRow(key, rows, budget) {
  const total = (field) => sum(rows.map((row) => row[field]));
  const tokens = facts(`${rough(total("prompt_tokens"))} in`, `${rough(total("generated_tokens"))} out`);
  const spent = budget && budget.used >= budget.limit;
  const detail = el("span", { class: "detail end" }, facts(count(total("requests"), "request"), tokens));
  const title = el("p", { class: "title" }, el("strong", {}, key), spent && badge("bad", "budget spent"), detail);
  return el("li", { class: "stack", "data-key": key }, title, budget && budgetGauge(budget));
}

function budgetGauge({ used, limit, period, resets_at: resets }) {
  const tone = used >= limit ? "bad" : used >= NEARLY * limit ? "fourth" : "accent";
  const label = facts(`${rough(used)} of ${rough(limit)} tokens ${PERIODS[period]}`, `resets in ${about(resets - Date.now() / 1000)}`);
  return gauge(label, bar([[used, tone]], Math.max(used, limit)));
}
