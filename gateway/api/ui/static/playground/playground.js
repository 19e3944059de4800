// The playground's two steps: check a constraint with its samples, and generate under it.

import { hasOutput } from "../answer/parts.js";
import { addRecord, newAnswer, write } from "../answer/stream.js";
import { showExport } from "../export/dialog.js";
import { requestJson } from "../shared/api.js";
import { byId, notice, onClick, onSubmit, perFrame } from "../shared/dom.js";
import { modelPicker } from "../shared/picker.js";
import { requestBody } from "./constraint.js";
import { editor } from "./editor.js";
import { showResult } from "./result.js";
import { failure, success } from "./verdict.js";

export function playground() {
  const [model, verdict, button] = ["model", "verdict", "generate"].map(byId);
  const picker = modelPicker("model");
  const draft = editor(dropVerdict);
  let checking = null;
  let generating = null;
  let answer = null;

  function asked() {
    const messages = [{ role: "user", content: draft.prompt() }];
    return { constraint: draft.constraint(), fields: { model: model.value || undefined, messages, max_tokens: draft.limit() } };
  }

  /** A verdict is only ever shown beside the text that it is about. */
  function dropVerdict() {
    checking?.abort();
    verdict.replaceChildren();
  }

  /** An old answer is worth keeping to compare with. An old error would point at text that has moved. */
  function draw() {
    const outdated = answer && JSON.stringify(answer.asked) !== JSON.stringify(asked());
    if (outdated && !generating && !hasOutput(answer)) answer = null;
    byId("outdated").hidden = !(answer && outdated);
    showResult(answer);
  }

  async function check() {
    const [constraint, samples] = [draft.constraint(), draft.samples()];
    if (constraint.kind === "tools") return;
    dropVerdict();
    checking = new AbortController();
    const { signal } = checking;
    verdict.replaceChildren(notice("idle", "Checking…"));
    try {
      const body = requestBody(constraint, { model: model.value || undefined, samples });
      verdict.replaceChildren(...success(await requestJson("grammar", { body, signal }), constraint, samples));
    } catch (error) {
      if (!signal.aborted) verdict.replaceChildren(failure(error, constraint));
    }
    verdict.scrollIntoView({ block: "nearest" });
  }

  async function generate() {
    generating = new AbortController();
    const mine = (answer = newAnswer(asked()));
    const showEnding = () => byId("ending").scrollIntoView({ block: "nearest" });
    button.textContent = "Stop";
    draw();
    showEnding();
    await write(mine, mine.asked, generating.signal, perFrame(draw));
    generating = null;
    button.textContent = "Generate";
    draw();
    await addRecord(mine, () => answer === mine, draw);
    showEnding();
  }

  onSubmit(byId("check-form"), check);
  onSubmit(byId("generate-form"), () => generating || generate());
  onClick("#playground [data-offset]", undefined, ({ dataset }) => draft.reveal(Number(dataset.offset)));
  byId("export-playground").addEventListener("click", () => showExport(answer.asked));
  byId("playground").addEventListener("input", draw);
  model.addEventListener("change", dropVerdict);
  button.addEventListener("click", (event) => {
    const doubled = event.detail > 1;
    if (generating || doubled) event.preventDefault();
    if (!doubled) generating?.abort();
  });

  return {
    offerModels: picker.offer,
    constraint: draft.constraint,
    /** For another key. Whoever has theirs forgotten may be handing the tab over, so their drafts go too. */
    reset(forget) {
      dropVerdict();
      generating?.abort();
      answer = null;
      if (forget) for (const each of [draft, picker]) each.forget();
      draw();
    },
  };
}
