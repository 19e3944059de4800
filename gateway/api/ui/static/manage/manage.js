// The admin's view: models, keys and speed.

import { byId, emptyRow, patch } from "../shared/dom.js";
import { offerModels, watchKeys } from "./keys.js";
import { library } from "./library.js";
import { showSpeed } from "./speed.js";

/**
 * `refresh` asks for the status at once, `signIn` makes a secret this tab's key, and `chatWith` chooses the chat's model.
 * Returns what takes each status.
 */
export function manage({ caller, role }, signal, { refresh, signIn, chatWith }) {
  const hasLibrary = role === "node";
  byId("not-admin").hidden = caller.admin;
  byId("add-form").hidden = !hasLibrary;
  for (const column of document.querySelectorAll("#manage .column")) column.hidden = !caller.admin;
  if (!caller.admin) return () => {};

  watchKeys(caller, signal, signIn);
  const showLibrary = hasLibrary && library(signal, refresh, chatWith);
  if (!hasLibrary) patch(byId("library"), emptyRow("This is a front. Models are added and removed on its nodes."));
  return (status) => {
    if (showLibrary) showLibrary(status);
    offerModels(status);
    showSpeed(status);
  };
}
