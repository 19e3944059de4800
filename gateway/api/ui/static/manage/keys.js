// Lists the keys, makes one and shows its secret once, and revokes one.

import { requestJson, signInBy } from "../shared/api.js";
import { confirmed } from "../shared/dialogs.js";
import { badge, byId, el, emptyRow, notice, onClick, onSubmit, patch, smallButton } from "../shared/dom.js";
import { facts, moment } from "../shared/format.js";
import { summary } from "../shared/parts.js";
import { poll } from "../shared/poll.js";
import { showFailure, showSuccess } from "../shared/toast.js";

/** `signIn` makes a secret the key of this tab. */
export function watchKeys(caller, signal, signIn) {
  const [list, form, problem] = ["keys", "new-key", "key-problem"].map(byId);
  let first = false; // whether the next key would be the gateway's first
  let making = false;

  function onData({ keys, can_add: canAdd, why_not: whyNot }) {
    first = !keys.length;
    patch(list, ...keys.map(keyRow), !canAdd && emptyRow(`No key can be made here: ${whyNot}`));
    form.hidden = !canAdd;
    byId("first-key").hidden = !first;
    byId("key-grant").hidden = byId("key-grant").disabled = first;
    patch(byId("make-key"), first ? "Make the admin key" : "Make key");
  }

  async function make() {
    const body = JSON.stringify(first ? { name: form.elements.name.value.trim(), admin: true } : fieldsOf(form));
    // Without `signal`: a secret that is lost on the way cannot be asked for again.
    async function ask(isFirst) {
      const made = await requestJson("admin/keys", { body, signsIn: isFirst });
      if (isFirst) signIn(made.key);
      showSecret(made, isFirst, signIn);
    }
    making = true;
    try {
      await (first ? signInBy(() => ask(true)) : ask(false));
      form.reset();
      refresh();
    } catch (error) {
      patch(problem, notice("bad", "The key was not made", el("p", {}, error.message)));
    }
    making = false;
  }

  async function revoke({ dataset: { revoke: name } }) {
    const own = name === caller.name ? " This tab uses it too, and will be signed out." : "";
    if (!(await confirmed(`Revoke ${name}?`, `Whatever uses this key is refused from now on.${own}`, "Revoke"))) return;
    try {
      await requestJson(`admin/keys/${encodeURIComponent(name)}`, { method: "DELETE", signal });
      showSuccess(`${name} was revoked`);
      list.focus();
    } catch (error) {
      if (!signal.aborted) showFailure(`Could not revoke ${name}`, error.message);
    }
    refresh();
  }

  form.hidden = true;
  const onError = (error) => error.status && patch(list, emptyRow(error.message));
  const refresh = poll(() => "admin/keys", { everyMs: 10_000, signal, onData, onError, fills: list });
  onSubmit(form, () => making || make(), signal);
  form.addEventListener("input", () => patch(problem), { signal });
  onClick("[data-revoke]", signal, revoke);
}

function fieldsOf({ elements }) {
  const text = (name) => elements[name].value.trim() || undefined;
  const models = text("models")?.split(/[\s,]+/).filter(Boolean);
  return { name: text("name"), admin: elements.admin.checked, models, limits: { rate: text("rate"), tokens: text("tokens") }, expires: text("expires") };
}

function keyRow({ name, source, admin, models, limits, expires, expired }) {
  const detail = facts(
    models ? models.join(", ") || "no model" : "every model",
    limits.rate && `${limits.rate} requests`,
    limits.tokens && `${limits.tokens} tokens`,
    limits.concurrent && `${limits.concurrent} at once`,
    expires && `until ${moment(new Date(expires))}`,
    source === "config" && "named in the config",
  );
  const state = expired ? badge("bad", "expired") : admin && badge("accent", "admin");
  const button = source === "state" && smallButton("Revoke", { "aria-label": `Revoke ${name}`, "data-revoke": name });
  return el("li", { class: "entry", "data-key": name }, summary(name, state, detail), el("div", { class: "row" }, button));
}

function showSecret({ name, key }, inUse, signIn) {
  const [dialog, secret] = ["secret", "secret-text"].map(byId);
  patch(byId("secret-title"), `The key of ${name}`);
  secret.textContent = key;
  byId("secret-in-use").hidden = !inUse;
  byId("secret-use").hidden = inUse;
  dialog.returnValue = "";
  dialog.onclose = () => {
    secret.replaceChildren();
    if (dialog.returnValue === "use") signIn(key);
    else byId("manage").focus();
  };
  dialog.showModal();
}
