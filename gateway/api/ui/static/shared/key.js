// The form that asks for an API key, and the button that forgets it.

import { request, storedKey } from "./api.js";
import { byId } from "./dom.js";

/** `onChange` is told if the key was `forgotten` at the user's wish, or if they have `signedIn`. */
export function keyForm(onChange) {
  const [form, input, toggle, cancel, reason] = ["key-form", "key", "key-toggle", "key-cancel", "key-reason"].map(byId);

  function open(why) {
    form.hidden = false;
    form.reset();
    reason.textContent = `${why} The key is kept in this tab only.`;
    input.focus();
  }

  function close() {
    form.reset();
    form.hidden = true;
    toggle.focus();
  }

  /** Without a view behind it, the form has nothing to give way to. */
  function setRequired(required) {
    cancel.hidden = toggle.hidden = required;
    toggle.textContent = storedKey.get() ? "Forget key" : "Enter a key";
  }

  function use(key) {
    storedKey.set(key);
    setRequired(false);
    form.reset();
    form.hidden = true;
    onChange({ signedIn: true });
  }

  // A key is tried before it is used, so that a wrong one changes nothing.
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const key = input.value.trim();
    try {
      await request("status?events=0", { key });
    } catch (error) {
      return open(whyRefused(error));
    }
    use(key);
  });
  cancel.addEventListener("click", close);
  form.addEventListener("keydown", ({ key }) => key === "Escape" && !cancel.hidden && close());
  toggle.addEventListener("click", () => {
    if (!storedKey.get()) return open("Use one of the gateway's keys.");
    storedKey.clear();
    setRequired(false);
    onChange({ forgotten: true });
  });

  setRequired(false);
  return {
    use,
    require() {
      setRequired(true);
      if (form.hidden) open("This gateway needs a key.");
    },
    /** For a key that was taken once, and has since expired or been removed. */
    drop(error) {
      storedKey.clear();
      setRequired(false);
      open(whyRefused(error));
      onChange();
    },
  };
}

/** The rest of a 401's message is advice for programs. */
const whyRefused = ({ status, message }) => (status === 401 ? `Refused: ${message.split(";")[0]}.` : message);
