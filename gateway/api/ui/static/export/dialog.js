// The dialog that shows a request as code, in the API and the language that are chosen.

import { ROOT, storedKey } from "../shared/api.js";
import { byId } from "../shared/dom.js";
import { APIS, parseExactly } from "./apis.js";
import { curl, python } from "./snippets.js";

const LANGUAGES = { curl, python };

export function showExport({ fields, constraint: { kind, text } }) {
  const [dialog, code] = ["export", "export-code"].map(byId);
  const chosen = (name) => dialog.querySelector(`[name=${name}]:checked`).value;
  const request = { ...fields, ...(text.trim() && { [kind]: kind === "grammar" ? text : parseExactly(text) }) };

  function draw() {
    const api = chosen("api");
    const { path, body } = APIS[api];
    code.textContent = LANGUAGES[chosen("language")]({ api, root: ROOT.href, path, body: body(request), keyed: Boolean(storedKey.get()) });
  }

  dialog.onchange = draw;
  dialog.onclose = () => dialog.open || code.replaceChildren();
  draw();
  dialog.showModal();
}
