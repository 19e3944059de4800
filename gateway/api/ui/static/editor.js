// The playground's fields: a grammar or a schema, its samples and a prompt. Each kind keeps its own draft.

import { byId, el } from "./dom.js";
import { characterAt } from "./locate.js";

const EXAMPLES = {
  grammar: {
    text: `root  ::= piece " to " file rank
piece ::= "pawn" | "knight" | "bishop" | "queen"
file  ::= [a-h]
rank  ::= [1-8]`,
    samples: ["knight to f3"],
    prompt: "Name a chess move.",
  },
  schema: {
    text: `{
  "type": "object",
  "properties": {
    "city": {"type": "string", "maxLength": 20},
    "coastal": {"type": "boolean"}
  },
  "required": ["city", "coastal"],
  "additionalProperties": false
}`,
    samples: ['{"city": "Lisbon", "coastal": true}'],
    prompt: "Describe the capital of France in JSON.",
  },
};

/** `onEdit` is called whenever the constraint or a sample changes. */
export function editor(onEdit) {
  const [form, source, list, add, prompt] = ["check-form", "source", "samples", "add-sample", "prompt"].map(byId);
  const drafts = { ...EXAMPLES };
  const samples = () => [...list.querySelectorAll("textarea")].map((field) => field.value);
  // Text pasted from a file may open with a byte order mark, which the gateway does not count.
  const text = () => source.value.replace(/^\ufeff+/, "");
  let kind;

  function showSamples(values) {
    list.replaceChildren(...values.map(sampleRow));
    onEdit();
  }

  function sampleRow(value, place) {
    const id = `sample-${place}`;
    const remove = el("button", { type: "button", "aria-label": `Remove sample ${place + 1}` }, "✕");
    remove.addEventListener("click", () => {
      showSamples(samples().toSpliced(place, 1));
      add.focus();
    });
    const field = el("textarea", { id, rows: 1, spellcheck: false, autocapitalize: "off" }, value);
    return el("div", { class: "row" }, el("label", { for: id }, `Sample ${place + 1}`), field, remove);
  }

  function openDraft() {
    if (kind) drafts[kind] = { text: source.value, samples: samples(), prompt: prompt.value };
    kind = form.elements.kind.value;
    source.value = drafts[kind].text;
    prompt.value = drafts[kind].prompt;
    showSamples(drafts[kind].samples);
  }

  add.addEventListener("click", () => {
    showSamples([...samples(), ""]);
    list.lastChild.querySelector("textarea").focus();
  });
  form.addEventListener("input", ({ target }) => (target.name === "kind" ? openDraft() : onEdit()));
  openDraft();

  return {
    constraint: () => ({ kind, text: text() }),
    samples,
    prompt: () => prompt.value,
    reveal(offset) {
      const start = offset + source.value.length - text().length;
      source.setSelectionRange(start, start + characterAt(source.value, start).length);
      source.focus();
    },
  };
}
