// Shows each key's usage, the largest first, and how much of its budget is gone.

import { badge, byId, el, emptyRow, patch } from "../shared/dom.js";
import { about, count, facts, rough, sum } from "../shared/format.js";
import { bar, gauge } from "../shared/parts.js";
import { poll } from "../shared/poll.js";

const NEARLY = 0.8;
const PERIODS = { minute: "this minute", hour: "this hour", day: "today", month: "this month" };

export function watchUsage(signal) {
  const [list, since] = ["usage", "since"].map(byId);

  function onData({ usage, budgets, names }) {
    const rows = Map.groupBy(usage, ({ key }) => key);
    const budgetOf = new Map(budgets.map((budget) => [budget.key, budget]));
    const nameOf = new Map(Object.entries(names));
    const keys = [...new Set([...budgetOf.keys(), ...rows.keys()])].sort();
    const accounts = keys.map((key) => ({ key, name: nameOf.get(key) ?? key, rows: rows.get(key) ?? [], budget: budgetOf.get(key) }));
    const ranked = accounts.toSorted((a, b) => tokensOf(b.rows) - tokensOf(a.rows));
    patch(list, ranked.length ? ranked.map(usageRow) : emptyRow("None in these days."));
    patch(byId("usage-total"), ranked.length > 1 && usageRow({ name: "All keys", rows: usage }));
    patch(byId("key-names"), accounts.map(({ name }) => el("option", { value: name })));
  }

  function onError(error) {
    if (!error.status) return;
    patch(list, emptyRow(error.message));
    patch(byId("usage-total"));
  }

  const refresh = poll(() => `usage?since=${since.value}`, { everyMs: 5000, signal, onData, onError, fills: list });
  since.addEventListener("change", refresh, { signal });
}

const tokensOf = (rows) => sum(rows.map((row) => row.prompt_tokens + row.generated_tokens));

function usageRow({ key, name, rows, budget }) {
  const total = (field) => sum(rows.map((row) => row[field]));
  const tokens = facts(`${rough(total("prompt_tokens"))} in`, `${rough(total("generated_tokens"))} out`);
  const spent = budget && budget.used >= budget.limit;
  const detail = el("span", { class: "detail end" }, facts(count(total("requests"), "request"), tokens));
  const title = el("p", { class: "title" }, el("strong", {}, name), spent && badge("bad", "budget spent"), detail);
  return el("li", { class: "stack", "data-key": key }, title, budget && budgetGauge(budget));
}

function budgetGauge({ used, limit, period, resets_at: resets }) {
  const tone = used >= limit ? "bad" : used >= NEARLY * limit ? "fourth" : "accent";
  const label = facts(`${rough(used)} of ${rough(limit)} tokens ${PERIODS[period]}`, `resets in ${about(resets - Date.now() / 1000)}`);
  return gauge(label, bar([[used, tone]], Math.max(used, limit)));
}
