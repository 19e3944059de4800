// Requests to the gateway, and the key that they carry.

// This file is at <prefix>/ui/api.js, whatever prefix a proxy serves the gateway under.
const ROOT = new URL("..", import.meta.url);
const KEY_ITEM = `llama-gateway key ${ROOT.pathname}`;

export const storedKey = {
  get: () => sessionStorage.getItem(KEY_ITEM),
  set: (key) => sessionStorage.setItem(KEY_ITEM, key),
  clear: () => sessionStorage.removeItem(KEY_ITEM),
};

/** The gateway's error object: `status` and `code`, and `line` and `column` or `pointer` if it has a place. */
export class ApiError extends Error {
  constructor(fields) {
    super();
    Object.assign(this, fields);
  }
}

/** The response if it is a success. `body` is JSON text, and makes the request a POST. */
export async function request(path, { body, signal }) {
  const key = storedKey.get();
  const response = await fetch(new URL(path, ROOT), {
    method: body ? "POST" : "GET",
    headers: { ...(body && { "Content-Type": "application/json" }), ...(key && { Authorization: `Bearer ${key}` }) },
    cache: "no-store",
    body,
    signal,
  });
  if (response.ok) return response;
  // A proxy on the way answers in words of its own.
  const { error } = (await response.json().catch(() => null)) ?? {};
  const fields = error?.message ? error : { message: `the answer was HTTP ${response.status}` };
  throw new ApiError({ ...fields, status: response.status });
}

/** The data of each server-sent event. One that the connection cut in two is left out. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const lines = chunk.value.split("\n");
    lines[0] = partial + lines[0];
    partial = lines.pop();
    yield* lines.filter((line) => line.startsWith("data:")).map((line) => line.slice("data:".length).trim());
  }
}
