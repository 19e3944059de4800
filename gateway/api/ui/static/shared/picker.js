// A select of the chat models, with a line on the chosen one. The choice outlives a reload of the tab.

import { stored } from "./api.js";
import { byId, offer, patch } from "./dom.js";
import { facts, whole } from "./format.js";

/** For the select with this id, and the line with the id `${id}-detail`. */
export function modelPicker(id) {
  const [select, kept] = [byId(id), stored(id)];
  let offered = [];
  const named = (wanted) => offered.find(({ name }) => name === wanted);

  /** A select cuts a long name, and two may differ only at the end. */
  function describe() {
    const { name, loaded, context, vision } = named(select.value) ?? {};
    const detail = name && facts(name, context && `${whole(context)} tokens`, vision && "sees images", !loaded && "not loaded, so a request loads it");
    patch(byId(`${id}-detail`), detail);
  }

  select.addEventListener("change", () => {
    kept.set(select.value);
    describe();
  });

  return {
    chosen: () => named(select.value),
    forget: kept.clear,
    /** One that is not on offer yet is chosen once it is. */
    choose(name) {
      if (named(name)) select.value = name;
      kept.set(name);
      describe();
    },
    /** A model's kind is unknown until its file is here, so such a one is offered too. */
    offer(models) {
      offered = models.filter(({ kind }) => (kind ?? "chat") === "chat");
      // The first choice is a loaded model, so that trying the page evicts nobody's.
      const chosen = named(kept.get()) ?? named(select.value) ?? offered.find(({ loaded }) => loaded);
      offer(select, offered.map(({ name }) => [name, name]));
      if (chosen && chosen.name !== select.value) select.value = chosen.name;
      describe();
    },
  };
}
