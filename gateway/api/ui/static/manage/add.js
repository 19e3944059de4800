// Adds a model by its source, in two steps: whether it fits, and then its download.

import { requestJson } from "../shared/api.js";
import { byId, el, notice, onClick, onSubmit, patch } from "../shared/dom.js";
import { bytes, facts, whole } from "../shared/format.js";

/** `onAdded` is given the model's name. */
export function addForm(signal, onAdded) {
  const [form, verdict] = ["add-form", "fit"].map(byId);
  const { source, name, context } = form.elements;
  let checking = null;

  /** A verdict is only ever shown beside the source that it is about. */
  function dropVerdict() {
    checking?.abort();
    patch(verdict);
  }

  function ask(more, until) {
    const fields = { source: source.value.trim(), name: name.value.trim() || undefined, context: context.valueAsNumber || undefined };
    return requestJson("admin/models", { body: JSON.stringify({ ...fields, ...more }), signal: until });
  }

  async function check() {
    dropVerdict();
    checking = new AbortController();
    const over = AbortSignal.any([signal, checking.signal]);
    patch(verdict, notice("idle", "Reading the model's header…"));
    try {
      const fit = await ask({ dry_run: true }, over);
      patch(verdict, fitNotice(fit, Object.keys(fit.memory).length ? null : hubHint(source.value.trim())));
      if (form.contains(document.activeElement)) verdict.querySelector("button")?.focus();
    } catch (error) {
      if (!over.aborted) patch(verdict, notice("bad", "It cannot be added", el("p", {}, error.message)));
    }
  }

  function checkOffered({ dataset }) {
    source.value = dataset.source;
    source.focus();
    check();
  }

  async function add() {
    patch(verdict, notice("idle", "Adding…"));
    try {
      const added = await ask({}, signal);
      form.reset();
      patch(verdict);
      onAdded(added.name);
    } catch (error) {
      if (!signal.aborted) patch(verdict, notice("bad", "It was not added", el("p", {}, error.message)));
    }
  }

  onSubmit(form, check, signal);
  form.addEventListener("input", dropVerdict, { signal });
  onClick("#fit .primary", signal, add);
  onClick("[data-source]", signal, checkOffered);
}

/** Hugging Face's own copy button gives OWNER/REPO, which the gateway takes for a name of Ollama's. */
function hubHint(typed) {
  const attributes = { type: "button", "data-source": `hf:${typed}` };
  return /^[\w-]+\/[^/]+$/.test(typed) && el("button", attributes, "Look for it on Hugging Face");
}

function fitNotice({ name, fits, problem, download, free, memory, usable, context }, hint) {
  const needs = Object.entries(memory).map(([device, size]) => `${device}: ${bytes(size)} of ${bytes(usable[device] ?? 0)}`);
  const disk = download ? `${bytes(download)} to download, with ${bytes(free)} of disk free` : fits && "Nothing to download";
  return notice(
    !fits ? "bad" : problem ? "warn" : "good",
    fits ? `${name} fits` : needs.length ? `${name} does not fit` : "It cannot be added",
    problem && el("p", {}, problem),
    needs.length && el("p", {}, facts(...needs, context && `a context of ${whole(context)} tokens`)),
    disk && el("p", {}, disk),
    fits && el("button", { type: "button", class: "primary" }, download ? "Download and add" : "Add"),
    hint,
  );
}
