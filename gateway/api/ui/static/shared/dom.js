// Builds elements, and brings the page in line with them. A string only ever becomes a text node.

export function el(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export const byId = (id) => document.getElementById(id);

export const badge = (tone, text) => el("span", { class: `badge ${tone}` }, text);

export function notice(tone, title, ...rest) {
  return el("div", { class: `notice ${tone}` }, el("p", {}, el("strong", {}, title)), ...rest);
}

export const smallButton = (label, attributes) => el("button", { type: "button", class: "small", "data-key": label, ...attributes }, label);

/** It copies the `pre` beside it, unless `attributes` say what it does. */
export const copyButton = (attributes = { "data-copy": "" }) => smallButton("Copy", { "data-own": true, ...attributes });

export const emptyRow = (text) => el("li", { class: "muted" }, text);

/** Fills a card's list, and hides the card while there is nothing to list. */
export function showList(id, rows) {
  patch(byId(id), rows);
  byId(id).closest("section").hidden = !byId(id).hasChildNodes();
}

/** Gives a select these `[value, label]` pairs, and keeps what is chosen. */
export function offer(select, choices) {
  const { value } = select;
  patch(select, choices.map(([each, label]) => el("option", { value: each, "data-key": each }, label)));
  if (select.value !== value && choices.some(([each]) => each === value)) select.value = value;
}

/** Whether the focus is in none but these places. Work that ends later may move it only then: the user may have gone on. */
export function focusIsWithin(...places) {
  const { activeElement, body } = document;
  return activeElement === body || places.some((place) => place.contains(activeElement));
}

/** For elements that `patch` makes and drops. The second click of a double click would hit what replaced the first. */
export function onClick(selector, signal, handle) {
  const listen = ({ target, detail }) => detail < 2 && target.closest(selector) && handle(target.closest(selector));
  document.addEventListener("click", listen, { signal });
}

/** Runs `action` when the form is submitted, as Ctrl+Enter does from any of its fields. */
export function onSubmit(form, action, signal) {
  function submit(event) {
    event.preventDefault();
    action();
  }
  function shortcut(event) {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  }
  form.addEventListener("submit", submit, { signal });
  form.addEventListener("keydown", shortcut, { signal });
}

/** A function that has `draw` run before the next frame, once however often it is called. */
export function perFrame(draw) {
  let frame;
  return () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(draw);
  };
}

/**
 * Gives `parent` these children while touching as little as it can, so that a poll keeps focus,
 * selection and scroll. Children are paired by `data-key`, or else by place.
 * An element with `data-own` is filled by other code, and is left as it is.
 */
export function patch(parent, ...children) {
  const fresh = keyed(nodes(children));
  const old = keyed([...parent.childNodes]);
  for (const [key, node] of old) {
    if (!fresh.has(key)) node.remove();
  }
  let cursor = parent.firstChild;
  for (const [key, wanted] of fresh) {
    const node = old.get(key) ?? wanted;
    if (node !== wanted) update(node, wanted);
    if (node === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(node, cursor);
  }
}

function update(node, wanted) {
  if ((node.dataset?.own && wanted.dataset.own) || node.isEqualNode(wanted)) return;
  if (node.nodeType === Node.TEXT_NODE) {
    // Text that is being copied holds still until the selection moves on.
    const selection = getSelection();
    if (selection.isCollapsed || !selection.containsNode(node, true)) node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) node.setAttribute(name, value);
  patch(node, [...wanted.childNodes]);
}

function keyed(list) {
  const found = new Map();
  list.forEach((node, place) => {
    const key = `${node.nodeName} ${node.dataset?.key ?? place}`;
    found.set(found.has(key) ? `${place} ${key}` : key, node);
  });
  return found;
}

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  for (const child of nodes(children)) element.append(child);
  return element;
}

/** Leaves out what is falsy, so that a child can be written as `condition && el(...)`. */
function nodes(children) {
  const present = children.flat().filter(Boolean);
  return present.map((child) => (child instanceof Node ? child : new Text(child)));
}
