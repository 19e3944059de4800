// The form that asks for an API key, and the button that forgets it.

import { storedKey } from "./api.js";
import { byId } from "./dom.js";

export function keyForm(onChange) {
  const [form, input, toggle, reason] = ["key-form", "key", "key-toggle", "key-reason"].map(byId);

  function open(why) {
    form.hidden = false;
    reason.textContent = `${why} The key is kept in this tab only.`;
  }

  function label() {
    toggle.textContent = storedKey.get() ? "Forget key" : "Enter a key";
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    storedKey.set(input.value.trim());
    form.reset();
    form.hidden = true;
    toggle.focus();
    label();
    onChange();
  });

  toggle.addEventListener("click", () => {
    if (storedKey.get()) {
      storedKey.clear();
      label();
      onChange();
    } else {
      open("Use one of the gateway's keys.");
      input.focus();
    }
  });

  label();
  return {
    /** For a 401, after which there is nothing else on the page to do. */
    ask() {
      open(storedKey.get() ? "That key is not valid." : "This gateway needs a key.");
      storedKey.clear();
      label();
      input.focus();
    },
  };
}
