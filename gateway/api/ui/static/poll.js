// Asks for a route again and again, one request at a time, while the page can be seen.

import { request } from "./api.js";

const PATIENCE_MS = 10_000;

/**
 * Hands each body to `onText` and each failure to `onError`, until `signal` aborts. A refusal also
 * ends it: the same key would be refused again, and would fill the gateway's log.
 */
export async function poll(path, { everyMs, signal, onText, onError }) {
  while (!signal.aborted) {
    try {
      if (!document.hidden) {
        const response = await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
        const text = await response.text();
        if (!signal.aborted) onText(text);
      }
    } catch (error) {
      if (!signal.aborted) onError(error);
      if (isRefusal(error)) return;
    }
    await new Promise((wake) => setTimeout(wake, everyMs));
  }
}

export const isRefusal = (error) => error.status === 401 || error.status === 403;
