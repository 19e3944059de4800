// Lists the keys, makes one and shows its secret once, and revokes one.

import { requestJson, signInBy } from "../shared/api.js";
import { confirmed } from "../shared/dialogs.js";
import { badge, byId, el, emptyRow, focusIsWithin, notice, onClick, onSubmit, patch, smallButton } from "../shared/dom.js";
import { facts, moment } from "../shared/format.js";
import { summary } from "../shared/parts.js";
import { poll } from "../shared/poll.js";
import { showFailure, showSuccess } from "../shared/toast.js";

/** `signIn` makes a secret the key of this tab. */
export function watchKeys(caller, signal, signIn) {
  const [list, form, problem] = ["keys", "new-key", "key-problem"].map(byId);
  let first = false; // whether the next key would be the gateway's first
  let making = false;

  function onData({ keys, can_add: canAdd, why_not: whyNot, loss }) {
    first = !keys.length;
    const admins = keys.filter(({ admin, expired }) => admin && !expired);
    const isNeeded = (key) => admins.length === 1 && key === admins[0];
    patch(list, keys.map((key) => keyRow(key, isNeeded(key))), !canAdd && emptyRow(`No key can be made here: ${whyNot}`), loss && emptyRow(`Warning: ${loss}.`));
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
      if (focusIsWithin(list)) list.focus();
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

/** A key can be held to any of the models that are served. */
export function offerModels({ models }) {
  const choice = ({ name }) => el("label", { class: "row", "data-key": name }, el("input", { type: "checkbox", name: "models", value: name }), name);
  patch(byId("key-models"), models.map(choice));
}

function fieldsOf(form) {
  const { elements } = form;
  const text = (name) => elements[name].value.trim() || undefined;
  const ticked = new FormData(form).getAll("models");
  const models = ticked.length ? ticked : undefined;
  return { name: text("name"), admin: elements.admin.checked, models, limits: { rate: text("rate"), tokens: text("tokens") }, expires: text("expires") };
}

/** The gateway would refuse to revoke a key that `isNeeded`. */
function keyRow({ name, source, admin, models, limits, expires, expired }, isNeeded) {
  const detail = facts(
    models ? models.join(", ") || "no model" : "every model",
    limits.rate && `${limits.rate} requests`,
    limits.tokens && `${limits.tokens} tokens`,
    limits.concurrent && `${limits.concurrent} at once`,
    expires && `until ${moment(new Date(expires))}`,
    source === "config" && "named in the config",
    source === "state" && isNeeded && "to revoke it, make another admin's key first",
  );
  const state = expired ? badge("bad", "expired") : admin && badge("accent", "admin");
  const button = source === "state" && !isNeeded && smallButton("Revoke", { "aria-label": `Revoke ${name}`, "data-revoke": name });
  return el("li", { class: "entry", "data-key": name }, summary(name, state, detail), el("div", { class: "row" }, button));
}

function showSecret({ name, key }, inUse, signIn) {
  const [dialog, secret] = ["secret", "secret-text"].map(byId);
  patch(byId("secret-title"), `The key of ${name}`);
  secret.textContent = key;
  byId("secret-in-use").hidden = !inUse;
  byId("secret-use").hidden = inUse;
  dialog.returnValue = "";
  // Escape is pressed from habit, and this key is the only way back in.
  dialog.onkeydown = (event) => {
    if (inUse && event.key === "Escape") event.preventDefault();
  };
  dialog.onclose = () => {
    secret.replaceChildren();
    if (dialog.returnValue === "use") signIn(key);
    else if (focusIsWithin(dialog, byId("new-key"))) byId("keys").focus();
  };
  dialog.showModal();
}
