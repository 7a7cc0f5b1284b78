// The form that edits a paused tensor.

import { h, select } from "./dom.js";

const CHOICES = [
  ["nonfinite", "NaN and infinite values"],
  ["...", "every value"],
  ["index", "the values at"],
];

/**
 * `change(route, body)` sends an edit and resolves to whether it was taken. `onTyping` is called
 * whenever `isUnapplied()` may have changed.
 */
export function editor(change, onTyping) {
  let unapplied = false;
  const index = h("input.mono", { "aria-label": "Index", placeholder: "0, 2:5", size: 10, hidden: true });
  const value = h("input.mono", { "aria-label": "New value", value: "0", size: 8 });
  const where = select("What to replace", CHOICES, "nonfinite", choose);
  const file = h("input", {
    type: "file",
    accept: ".npy",
    hidden: true,
    async onchange() {
      if (await change("replace", file.files[0])) discard();
      file.value = "";
    },
  });
  const discardButton = h("button.quiet", { type: "button", hidden: true, onclick: discard }, "Discard");
  const typed = () => JSON.stringify({ where: index.hidden ? where.value : index.value, value: value.value });

  function mark(isUnapplied) {
    unapplied = isUnapplied;
    discardButton.hidden = !unapplied;
    onTyping();
  }

  function discard() {
    value.value = value.defaultValue;
    mark(false);
  }

  function choose(choice) {
    where.value = choice;
    index.hidden = choice !== "index";
    index.required = !index.hidden;
  }

  async function apply() {
    const edit = typed();
    const isTaken = element.reportValidity() && (await change("edit", edit));
    if (isTaken && edit === typed()) mark(false);
    return isTaken;
  }

  /** Points the form at one element. What the user has typed stays. */
  function aim(position, current) {
    choose(position.length ? "index" : "...");
    index.value = position.join(", ");
    if (!unapplied) value.value = current;
    value.select();
  }

  const element = h(
    "form.row",
    {
      onsubmit: (event) => (event.preventDefault(), apply()),
      oninput: ({ target }) => (target === value || target === index) && mark(true),
    },
    "Replace",
    where,
    index,
    "with",
    value,
    h("button", {}, "Apply"),
    discardButton,
    h("button.quiet", { type: "button", onclick: () => file.click() }, "Load .npy"),
    file,
  );
  return { element, choose, aim, apply, isUnapplied: () => unapplied };
}
