// The chat's settings: a system prompt, samplers, and which of the playground's constraints applies.

import { storedJson } from "../shared/api.js";
import { byId, patch } from "../shared/dom.js";

const kept = storedJson("chat settings 1");
const NONE = { kind: "grammar", text: "" };

/** `constraintOf` gives the playground's draft of a kind. */
export function settings(constraintOf) {
  const form = byId("chat-settings");
  const { system, constraint: kind } = form.elements;
  const constraint = () => (kind.value ? constraintOf(kind.value) : NONE);
  const showConstraint = () => patch(byId("chat-constraint-text"), constraint().text);

  function changed() {
    kept.set(Object.fromEntries(new FormData(form)));
    showConstraint();
  }

  for (const [name, value] of Object.entries(kept.get() ?? {})) form.elements[name].value = value;
  byId("chat-options").open = matchMedia("(width >= 60rem)").matches;
  form.addEventListener("input", changed);
  form.addEventListener("submit", (event) => event.preventDefault());
  window.addEventListener("hashchange", showConstraint);
  byId("use-in-chat").addEventListener("click", () => {
    kind.value = constraintOf().kind;
    changed();
  });
  showConstraint();

  return {
    constraint,
    system: () => system.value,
    /** A blank one is left to the model's defaults. */
    samplers() {
      const given = [...form.querySelectorAll("[type=number]")].filter(({ value }) => value);
      return Object.fromEntries(given.map(({ name, valueAsNumber }) => [name, valueAsNumber]));
    },
    /** Shows the user a field that is out of its range. */
    areValid() {
      if (!form.checkValidity()) byId("chat-options").open = true;
      return form.reportValidity();
    },
    forget() {
      form.reset();
      kept.clear();
      showConstraint();
    },
  };
}
