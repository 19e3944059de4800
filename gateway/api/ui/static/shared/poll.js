// Asks for a route again and again, one request at a time, while what it fills can be seen.

import { ApiError, requestJson } from "./api.js";

const PATIENCE_MS = 10_000;

/**
 * Hands each answer for `path()` to `onData` and each failure to `onError`, until `signal` aborts.
 * A refusal also ends it: the same key would be refused again, and would fill the gateway's log.
 * Returns a function that asks again at once.
 */
export function poll(path, { everyMs, signal, onData, onError, fills = document.body }) {
  let round = new AbortController();
  let timer;

  async function ask() {
    round.abort();
    clearTimeout(timer);
    round = new AbortController();
    const over = AbortSignal.any([signal, round.signal]);
    try {
      if (!over.aborted && !document.hidden && !fills.closest(".view[hidden]")) {
        const data = await requestJson(path(), { signal: AbortSignal.any([over, AbortSignal.timeout(PATIENCE_MS)]) });
        if (!over.aborted) onData(data);
      }
    } catch (error) {
      if (!(error instanceof ApiError)) reportError(error);
      else if (!over.aborted) onError(error);
      if (isRefusal(error)) return;
    }
    if (!over.aborted) timer = setTimeout(ask, everyMs);
  }

  document.addEventListener("visibilitychange", ask, { signal });
  window.addEventListener("hashchange", ask, { signal });
  ask();
  return ask;
}

export const isRefusal = (error) => error.status === 401 || error.status === 403;
