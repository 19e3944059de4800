// The list of recent requests, and its filters. It holds still while one of them is open.

import { requestJson } from "../shared/api.js";
import { byId, emptyRow, offer, onClick, patch } from "../shared/dom.js";
import { swatch } from "../shared/parts.js";
import { poll } from "../shared/poll.js";
import { isVerdict, requestRow, STAGES } from "./request.js";

const MOST = 50;
const OUTCOMES = [["", "Any outcome"], ["error", "Any error"], ["ok", "Served"], ["running", "Running"], ["client_closed", "Client left"]];

export function watchRequests(caller, signal) {
  const [list, form, note] = ["requests", "filters", "requests-note"].map(byId);
  const filters = () => [...new FormData(form)].map(([name, value]) => [name, value.trim()]).filter(([, value]) => value);
  const codes = new Set();
  let records = [];
  let opened = null;
  let searched = false; // for an id, and not answered yet

  function draw() {
    const longest = Math.max(...records.map(({ seconds }) => seconds));
    const rows = records.map((record, place) => requestRow(record, place, longest, record === opened));
    patch(list, rows.length ? rows : emptyRow(whyNone(filters(), caller)));
    patch(note, opened ? "paused while one is open" : records.length === MOST ? `the latest ${MOST}` : "newest first");
  }

  /** A front adds what its node knows only when it is asked for one request. */
  async function fetchOpened() {
    const record = opened;
    const whole = await requestJson(`requests/${encodeURIComponent(record.id)}`, { signal }).catch((error) => error);
    if (signal.aborted) return;
    // Clients choose ids, so a later request may have the same.
    if (Math.abs(whole.time - record.time) < 0.01) Object.assign(record, whole);
    else if (record.code === "running" && whole.code === "request_not_found") record.code = "lost";
    draw();
  }

  function onData({ requests }) {
    // The prompt of a request whose client has left may be counted a moment after its end.
    const growing = ({ id, code, usage }) => code === "running" || requests.some((each) => each.id === id && each.usage?.prompt_tokens > (usage?.prompt_tokens ?? 0));
    if (opened) return growing(opened) && fetchOpened();
    records = requests.filter((record) => !(form.elements.code.value === "error" && isVerdict(record)));
    for (const { code, message } of records) if (message) codes.add(code);
    // Whoever pastes an id wants that request's story.
    if (!searched || records.length !== 1) return draw();
    toggle(records[0]);
    if (document.activeElement === byId("overview")) list.querySelector("button").focus(); // a link led here
  }

  function toggle(record) {
    opened = record === opened ? null : record;
    searched = false;
    draw();
    if (!opened) return;
    list.children[records.indexOf(opened)].scrollIntoView({ block: "nearest" });
    fetchOpened();
  }

  function onFilter() {
    opened = null;
    searched = Boolean(form.elements.id.value.trim());
    refresh();
  }

  form.reset();
  form.elements.key.hidden = !caller.admin;
  patch(byId("stages"), STAGES.map(({ tone, label }) => swatch(tone, label)));
  const path = () => `requests?${new URLSearchParams([...filters(), ["limit", MOST]])}`;
  const onError = (error) => error.status && patch(list, emptyRow(error.message));
  const refresh = poll(path, { everyMs: 2000, signal, onData, onError, fills: list });
  form.addEventListener("input", onFilter, { signal });
  form.addEventListener("submit", (event) => event.preventDefault(), { signal });
  onClick("#requests [aria-expanded]", signal, ({ dataset }) => toggle(records[dataset.place]));
  onClick("[data-request]", signal, ({ dataset }) => {
    form.reset();
    form.elements.id.value = dataset.request;
    onFilter();
  });

  return {
    offerFilters({ models, events }) {
      for (const { topic, reason } of events) if (topic === "refusal") codes.add(reason);
      offer(form.elements.model, [["", "Any model"], ...models.map(({ name }) => [name, name])]);
      offer(form.elements.code, [...OUTCOMES, ...[...codes].sort().map((code) => [code, code])]);
    },
  };
}

function whyNone(filters, caller) {
  if (!filters.length) return "None so far.";
  if (filters.length > 1 || filters[0][0] !== "id") return "No recent request matches.";
  const whose = caller.admin ? "" : " for this key";
  return `No request with this id is kept${whose}. Only the latest since the gateway started are; its log has a line for each.`;
}
