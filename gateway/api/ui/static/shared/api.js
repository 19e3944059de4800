// Requests to the gateway, and the key that they carry.

// This file is at <prefix>/ui/shared/api.js, whatever prefix a proxy serves the gateway under.
export const ROOT = new URL("../..", import.meta.url);

/** A text that is kept in this tab only, apart from that of any other gateway on the same host. */
export function stored(name) {
  const item = `llama-gateway ${name} ${ROOT.pathname}`;
  return {
    get: () => sessionStorage.getItem(item),
    set: (text) => sessionStorage.setItem(item, text),
    clear: () => sessionStorage.removeItem(item),
  };
}

/** As `stored`, for a value that may be large. */
export function storedJson(name) {
  const { get, set, clear } = stored(name);
  return {
    get: () => JSON.parse(get()),
    /** Whether there was room for it. */
    set(value) {
      try {
        set(JSON.stringify(value));
        return true;
      } catch {
        clear(); // past the browser's quota, an older value must not come back as if it were the last
        return false;
      }
    },
    clear,
  };
}

export const storedKey = stored("key");

let signingIn = Promise.resolve();

/** Holds other requests back until `work` has stored a key: a gateway's first key shuts out all without one. */
export function signInBy(work) {
  const working = work();
  signingIn = working.catch(() => {});
  return working;
}

/** The gateway's error object: `status` and `code`, and `line` and `column` or `pointer` if it has a place. */
export class ApiError extends Error {
  constructor(fields) {
    super();
    Object.assign(this, fields);
  }
}

/** The response if it is a success. `body` is JSON text, and makes the request a POST. `signsIn` is for the work of `signInBy`. */
export async function request(path, options = {}) {
  if (!options.signsIn) await signingIn;
  const { body, signal, method = body ? "POST" : "GET", key = storedKey.get() } = options;
  const response = await fetch(new URL(path, ROOT), {
    method,
    headers: { ...(body && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }) },
    cache: "no-store",
    body,
    signal,
  }).catch(failWith("The gateway cannot be reached."));
  if (response.ok) return response;
  // It may have been on its way when the first key was made.
  if (response.status === 401 && !key && !options.signsIn && (await signingIn.then(storedKey.get))) return request(path, options);
  // A proxy on the way answers in words of its own.
  const { error } = (await response.json().catch(() => null)) ?? {};
  const fields = error?.message ? error : { message: `A proxy answered HTTP ${response.status} in place of the gateway.` };
  throw new ApiError({ ...fields, status: response.status });
}

export async function requestJson(path, options) {
  return (await request(path, options)).json().catch(failWith("The gateway's answer did not arrive whole."));
}

/** The data of each server-sent event. One that the connection cut in two is left out. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(() => ({ done: true }));
  let partial = "";
  for (let chunk = await read(); !chunk.done; chunk = await read()) {
    const lines = chunk.value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim());
  }
}

/** A browser's own words, such as "Failed to fetch", tell an operator nothing. */
const failWith = (message) => (cause) => {
  throw new ApiError({ message: cause.name === "TimeoutError" ? "The gateway does not answer." : message });
};
