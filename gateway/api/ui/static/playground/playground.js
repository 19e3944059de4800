// The playground's two steps: check a constraint with its samples, and generate under it.

import { clearAnswer, hasAnswer, showAnswer } from "./answer.js";
import { request, requestJson } from "../shared/api.js";
import { requestBody } from "./constraint.js";
import { byId, el, notice, offer, patch } from "../shared/dom.js";
import { editor } from "./editor.js";
import { facts, whole } from "../shared/format.js";
import { failure, success } from "./verdict.js";

export function playground() {
  const [model, verdict, button, ending, limit] = ["model", "verdict", "generate", "ending", "max-tokens"].map(byId);
  const draft = editor(dropVerdict);
  const inputs = () => JSON.stringify([draft.constraint(), draft.prompt(), model.value, limit.value]);
  let checking = null;
  let generating = null;
  let answered = null; // the inputs that the answer is to
  let offered = [];

  /** A verdict is only ever shown beside the text that it is about. */
  function dropVerdict() {
    checking?.abort();
    verdict.replaceChildren();
  }

  function dropAnswer() {
    generating?.abort();
    answered = null;
    clearAnswer();
    markIfOutdated();
  }

  /** An old answer is worth keeping to compare with. An old error would point at text that has moved. */
  function markIfOutdated() {
    const outdated = answered !== null && answered !== inputs();
    if (outdated && !generating && !hasAnswer()) return dropAnswer();
    byId("outdated").hidden = !outdated;
  }

  const askVerdict = (constraint, samples, signal) =>
    requestJson("grammar", { body: requestBody(constraint, { model: model.value || undefined, samples }), signal });

  async function check() {
    const [constraint, samples] = [draft.constraint(), draft.samples()];
    if (constraint.kind === "tools") return;
    dropVerdict();
    checking = new AbortController();
    const { signal } = checking;
    verdict.replaceChildren(notice("idle", "Checking…"));
    try {
      verdict.replaceChildren(...success(await askVerdict(constraint, samples, signal), samples));
    } catch (error) {
      if (!signal.aborted) verdict.replaceChildren(failure(error, constraint, draft.reveal));
    }
  }

  async function generate() {
    dropAnswer();
    generating = new AbortController();
    const { signal } = generating;
    const constraint = draft.constraint();
    const fields = {
      model: model.value || undefined,
      messages: [{ role: "user", content: draft.prompt() }],
      max_tokens: limit.valueAsNumber,
      stream: true,
      stream_options: { include_usage: true },
    };
    answered = inputs();
    button.textContent = "Stop";
    ending.replaceChildren(notice("idle", "Generating…"));
    let outcome;
    try {
      // A typo that a check finds is no failed request, and stays out of the operator's errors.
      if (constraint.kind !== "tools" && constraint.text.trim()) await askVerdict(constraint, [], signal);
      const sentAt = performance.now();
      const response = await request("v1/chat/completions", { body: requestBody(constraint, fields), signal });
      outcome = await showAnswer(response, sentAt, signal);
    } catch (error) {
      const stopped = notice("warn", "Stopped", el("p", {}, "The text is incomplete."));
      outcome = signal.aborted ? stopped : failure(error, constraint, draft.reveal, hasAnswer() ? "The answer above is void" : "");
    }
    generating = null;
    button.textContent = "Generate";
    if (answered) ending.replaceChildren(outcome);
    markIfOutdated();
  }

  /** A select cuts a long name, and two may differ only at the end. */
  function describeModel() {
    const { name, loaded, context } = offered.find((each) => each.name === model.value) ?? {};
    patch(byId("model-detail"), name && facts(name, context && `${whole(context)} tokens`, !loaded && "not loaded, so a request loads it"));
  }

  onRun(byId("check-form"), check);
  onRun(byId("generate-form"), () => generating || generate());
  byId("playground").addEventListener("input", markIfOutdated);
  // The other kind has a prompt of its own, which this answer is not to.
  byId("kinds").addEventListener("change", dropAnswer);
  model.addEventListener("change", () => {
    dropVerdict();
    describeModel();
  });
  button.addEventListener("click", (event) => {
    const doubled = event.detail > 1;
    if (generating || doubled) event.preventDefault();
    if (!doubled) generating?.abort();
  });

  return {
    /** A model's kind is unknown until its file is here, so such a one is offered too. */
    offerModels(models) {
      offered = models.filter(({ kind }) => (kind ?? "chat") === "chat");
      // The first choice is a loaded model, so that trying the page evicts nobody's.
      const chosen = offered.find(({ name }) => name === model.value) ?? offered.find(({ loaded }) => loaded);
      offer(model, offered.map(({ name }) => [name, name]));
      if (chosen && chosen.name !== model.value) model.value = chosen.name;
      describeModel();
    },
    /** For another key. Whoever has theirs forgotten may be handing the tab over, so their drafts go too. */
    reset(forget) {
      dropVerdict();
      dropAnswer();
      if (forget) draft.forget();
    },
  };
}

function onRun(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  });
}
