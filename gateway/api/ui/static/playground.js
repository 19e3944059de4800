// The playground's two steps: check a constraint with its samples, and generate under it.

import { endingNotice, readAnswer } from "./answer.js";
import { request } from "./api.js";
import { requestBody } from "./constraint.js";
import { byId, el, notice, patch } from "./dom.js";
import { editor } from "./editor.js";
import { failure, success } from "./verdict.js";

export function playground() {
  const [model, verdict, button] = ["model", "verdict", "generate"].map(byId);
  const [reasoning, answer, ending] = ["reasoning", "answer", "ending"].map(byId);
  let checking = null;
  let generating = null;
  const draft = editor(dropVerdict);

  /** A verdict is only ever shown beside the text that it is about. */
  function dropVerdict() {
    checking?.abort();
    verdict.replaceChildren();
  }

  function dropAnswer() {
    for (const part of [reasoning, answer, ending]) part.replaceChildren();
  }

  async function check() {
    dropVerdict();
    checking = new AbortController();
    const { signal } = checking;
    const [constraint, samples] = [draft.constraint(), draft.samples()];
    verdict.replaceChildren(notice("idle", "Checking…"));
    try {
      const body = requestBody(constraint, { model: model.value || undefined, samples });
      const response = await request("grammar", { body, signal });
      verdict.replaceChildren(...success(await response.json(), samples));
    } catch (error) {
      if (!signal.aborted) verdict.replaceChildren(failure(error, constraint, draft.reveal));
    }
  }

  async function generate() {
    generating = new AbortController();
    const { signal } = generating;
    const constraint = draft.constraint();
    button.textContent = "Stop";
    dropAnswer();
    ending.replaceChildren(notice("idle", "Generating…"));
    try {
      const body = requestBody(constraint, {
        model: model.value || undefined,
        messages: [{ role: "user", content: draft.prompt() }],
        max_tokens: byId("max-tokens").valueAsNumber,
        stream: true,
        stream_options: { include_usage: true },
      });
      const response = await request("v1/chat/completions", { body, signal });
      ending.replaceChildren(endingNotice(await readAnswer(response, showDelta)));
    } catch (error) {
      const lead = answer.hasChildNodes() ? "The answer above is void" : "";
      const stopped = notice("warn", "Stopped", el("p", {}, "The text is incomplete."));
      ending.replaceChildren(signal.aborted ? stopped : failure(error, constraint, draft.reveal, lead));
    } finally {
      generating = null;
      button.textContent = "Generate";
    }
  }

  function showDelta(delta) {
    if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
    if (delta.content) answer.append(delta.content);
  }

  onRun(byId("check-form"), check);
  onRun(byId("generate-form"), () => generating || generate());
  // The other kind has a prompt of its own, which this answer is not to.
  byId("kinds").addEventListener("change", () => generating || dropAnswer());
  button.addEventListener("click", (event) => {
    if (!generating) return;
    event.preventDefault();
    generating.abort();
  });

  return {
    /** A model's kind is unknown until its file is here, so such a one is offered too. */
    offerModels(models) {
      const offered = models.filter(({ kind }) => (kind ?? "chat") === "chat");
      // The first choice is a loaded model, so that trying the page evicts nobody's.
      const chosen = offered.find(({ name }) => name === model.value) ?? offered.find(({ loaded }) => loaded);
      patch(model, offered.map(({ name }) => el("option", { value: name, "data-key": name }, name)));
      if (chosen && chosen.name !== model.value) model.value = chosen.name;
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
