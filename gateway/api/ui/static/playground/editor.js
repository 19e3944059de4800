// The playground's fields: a constraint, its samples and a prompt. Each kind keeps its own draft.

import { byId, el } from "../shared/dom.js";
import { forgetDrafts, loadDrafts, saveDrafts } from "./drafts.js";
import { numberLines, showPlace } from "./lines.js";
import { characterAt } from "./locate.js";

/** `onEdit` is called whenever the constraint or a sample changes. */
export function editor(onEdit) {
  const [form, list, add, limit] = ["check-form", "samples", "add-sample", "max-tokens"].map(byId);
  let source, prompt;
  const samples = () => [...list.querySelectorAll("textarea")].map((field) => field.value);
  // Text pasted from a file may open with a byte order mark, which the gateway does not count.
  const text = (kind = drafts.kind) => drafts[kind].text.replace(/^\ufeff+/, "");
  let drafts = loadDrafts();

  function save() {
    drafts[drafts.kind] = { text: source.value, samples: samples(), prompt: prompt.value };
    drafts.limit = limit.value;
    saveDrafts(drafts);
  }

  function edited() {
    save();
    numberLines(source.value);
    onEdit();
  }

  const showSamples = (values) => list.replaceChildren(...values.map(sampleRow));

  function sampleRow(value, place) {
    const id = `sample-${place}`;
    const remove = el("button", { type: "button", "aria-label": `Remove sample ${place + 1}` }, "✕");
    remove.addEventListener("click", () => {
      showSamples(samples().toSpliced(place, 1));
      edited();
      add.focus();
    });
    const field = el("textarea", { id, rows: 1, spellcheck: false, autocapitalize: "off" }, value);
    return el("div", { class: "row" }, el("label", { for: id }, `Sample ${place + 1}`), field, remove);
  }

  function openDraft() {
    const draft = drafts[drafts.kind];
    form.elements.kind.value = drafts.kind;
    byId("checks").hidden = drafts.kind === "tools";
    source = renew("source", draft.text);
    prompt = renew("prompt", draft.prompt);
    limit.value = drafts.limit;
    showSamples(draft.samples);
    numberLines(source.value);
  }

  add.addEventListener("click", () => {
    showSamples([...samples(), ""]);
    edited();
    list.lastChild.querySelector("textarea").focus();
  });
  form.addEventListener("input", ({ target }) => {
    if (target.name === "kind") {
      drafts.kind = target.value;
      openDraft();
    }
    edited();
  });
  byId("generate-form").addEventListener("input", save);
  openDraft();

  return {
    constraint: (kind = drafts.kind) => ({ kind, text: text(kind) }),
    samples,
    prompt: () => prompt.value,
    limit: () => limit.valueAsNumber,
    reveal(offset) {
      const start = offset + source.value.length - text().length;
      source.setSelectionRange(start, start + characterAt(source.value, start).length);
      source.focus({ preventScroll: true });
      showPlace(source.value.slice(0, start));
    },
    forget() {
      forgetDrafts();
      drafts = loadDrafts();
      openDraft();
    },
  };
}

/** Puts a new field in the old one's place, since a browser would undo the other draft's edits in this one. */
function renew(id, value) {
  const field = Object.assign(byId(id).cloneNode(), { value });
  byId(id).replaceWith(field);
  return field;
}
