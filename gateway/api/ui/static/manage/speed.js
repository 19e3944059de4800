// Shows the engines, and each model's speeds with what would raise them, as `llama-gateway bench` advises.

import { badge, byId, el, emptyRow, notice, patch } from "../shared/dom.js";
import { facts, rate } from "../shared/format.js";
import { summary } from "../shared/parts.js";

export function showSpeed({ engines, models, advice }) {
  const rows = models.filter(({ base }) => !base).map((model) => modelRow(model, advice[model.name]));
  const all = [...engines.map(engineRow), ...rows.filter(Boolean)];
  patch(byId("speed"), all.length ? all : emptyRow("No model has run yet."));
}

function engineRow({ name, kernels, advice }) {
  const heading = summary(name, badge("accent", "engine"), kernels.length ? `uses ${kernels.join(" ")}` : "uses none of the CPU's vector instructions");
  return el("li", { class: "stack", "data-key": `engine ${name}` }, heading, advice && notice("warn", "It is slower than it could be", el("p", {}, advice)));
}

function modelRow({ name, loaded, engine, speculation, speeds: { reading, writing }, change_error: refused }, advice) {
  if (!(loaded || reading || writing || refused || advice.length)) return null;
  const speeds = facts(reading && `reads ${rate(reading)} tokens a second`, writing && `writes ${rate(writing)} tokens a second`);
  return el(
    "li",
    { class: "stack", "data-key": name },
    summary(name, null, facts(speeds || "no request was long enough to time yet", engine && `engine ${engine}`, speculation && `speculation ${speculation}`)),
    advice.length && notice("warn", "To make it faster", advice.map((each) => el("p", {}, each))),
    refused && notice("bad", "A change was refused, so it runs as before", el("pre", {}, refused)),
  );
}
