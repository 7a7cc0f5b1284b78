// Builds elements. Children become text nodes, so a name can never become markup.

export const byId = (id) => document.getElementById(id);

const present = (children) =>
  children.flat(Infinity).filter((child) => child !== null && child !== undefined && child !== false);

function fill(element, attributes, children) {
  for (const [key, value] of Object.entries(attributes ?? {})) {
    if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else if (key === "style")
      Object.assign(element.style, value); // the policy forbids the attribute
    else if (value === true) element.setAttribute(key, "");
    else if (value !== false && value !== null && value !== undefined) element.setAttribute(key, value);
  }
  element.append(...present(children));
  return element;
}

/** h("a.primary", {href}, "text") */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = fill(document.createElement(tag), attributes, children);
  element.classList.add(...classes.filter(Boolean));
  return element;
}

/** A sentence of the commands, in which backticks stand around code. */
export const prose = (text) => text.split(/`([^`]+)`/).map((part, at) => (at % 2 ? h("code", {}, part) : part));

export function svg(tag, attributes, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

const shown = new WeakMap();
const FOCUSABLE = "a, button, input, select";

/** Rebuilds an element's children only when `data` has changed, and keeps the focus in place. */
export function show(element, data, build) {
  const key = JSON.stringify(data);
  if (shown.get(element) === key) return;
  shown.set(element, key);
  const focused = [...element.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  element.replaceChildren(...present([build()]));
  element.querySelectorAll(FOCUSABLE)[focused]?.focus({ preventScroll: true });
}

/** `options` are [value, text] pairs. */
export function select(label, options, chosen, onChange) {
  return h(
    "select",
    { "aria-label": label, onchange: (event) => onChange?.(event.target.value) },
    options.map(([value, text]) =>
      h("option", { value: String(value), selected: String(value) === String(chosen) }, text),
    ),
  );
}

export const card = (title, tools, ...children) =>
  h("section.card", { "aria-label": title }, h("div.card-head", {}, h("h2", {}, title), tools), children);

export const empty = (title, ...advice) => h("div.empty", {}, h("h2", {}, title), advice);

export const table = (headings, rows) =>
  h(
    "table",
    {},
    h(
      "thead",
      {},
      h(
        "tr",
        {},
        headings.map((heading) => h("th", {}, heading)),
      ),
    ),
    h(
      "tbody",
      {},
      rows.map((cells) =>
        h(
          "tr",
          {},
          cells.map((cell) => h("td", {}, cell)),
        ),
      ),
    ),
  );

export function toast(text, action) {
  const note = h("div.toast", { onclick: () => note.remove() }, h("span", {}, text), action);
  byId("toasts").replaceChildren(note);
  setTimeout(() => note.remove(), action ? 12000 : 6000);
}

/** An event handler whose failure is shown to the user. */
export const attempt =
  (action) =>
  async (...args) => {
    try {
      await action(...args);
    } catch (error) {
      toast(error.message);
    }
  };

/** A click handler that ignores the rest of a double click, which may land on what the first revealed. */
export const single = (action) => (event) => event.detail > 1 || action(event);

export function tip(x, y, ...lines) {
  const box = byId("tip");
  box.replaceChildren(...present(lines).map((line) => h("div", {}, line)));
  box.hidden = false;
  const left = x + 16 + box.offsetWidth > innerWidth ? x - 12 - box.offsetWidth : x + 16;
  box.style.left = `${Math.max(left, 0)}px`;
  box.style.top = `${Math.min(y + 16, innerHeight - box.offsetHeight - 4)}px`;
}

export function hideTip() {
  byId("tip").hidden = true;
}
