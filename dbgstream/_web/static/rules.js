// The list of rules, and the form for a new one.

import { attempt, byId, h, select, show, single } from "./dom.js";
import { MODES, addRule, isRemovable, removeRule } from "./gates.js";
import { isOwn } from "./session.js";
import { currentRun, live, on } from "./state.js";

const SHOWN = 200;

function terms(rule) {
  const parts = ["when", "every", "slot", "op", "run", "rank", "request"]
    .filter((field) => (rule[field] ?? null) !== null)
    .map((field) => `${field} ${rule[field]}`);
  if (rule.attached) parts.push(isOwn(rule) ? "this tab" : "another client");
  return parts.join(" · ");
}

const item = (rule) =>
  h(
    "li",
    {},
    h(`span.gate.${rule.mode}`, {}, rule.mode),
    h("code", { title: rule.pattern }, rule.pattern),
    h("span.muted", { title: terms(rule) }, terms(rule)),
    isRemovable(rule) &&
      h(
        "button.quiet",
        {
          "aria-label": `Remove the rule ${rule.pattern}`,
          onclick: single(attempt(() => removeRule(rule))),
        },
        "×",
      ),
  );

function newRuleForm() {
  const field = (label, attributes) =>
    h("label", {}, label, h("input", { spellcheck: "false", ...attributes }));
  const mode = select(
    "Mode",
    MODES.slice(1).map((name) => [name, name]),
  );
  const problem = h("p.problem", { role: "alert" });
  const form = h(
    "form",
    { hidden: true, onsubmit: submit },
    field("Pattern", { name: "pattern", placeholder: "blocks.*", required: true }),
    h("label", {}, "Mode", mode),
    field("When", { name: "when", placeholder: "always", list: "conditions" }),
    h(
      "datalist",
      { id: "conditions" },
      ["nan", "nonfinite", "absmax > 1e4"].map((value) => h("option", { value })),
    ),
    field("Every N steps", { name: "every", type: "number", min: 1 }),
    field("Rank", { name: "rank", type: "number", min: 0, placeholder: "all" }),
    field("Request", { name: "request", placeholder: "any" }),
    h("label.check", {}, h("input", { name: "scoped", type: "checkbox", checked: true }), "This run only"),
    problem,
    h("button.primary", {}, "Add rule"),
  );

  async function submit(event) {
    event.preventDefault();
    const { pattern, when, every, rank, request, scoped } = form.elements;
    try {
      await addRule({
        pattern: pattern.value.trim(),
        mode: mode.value,
        when: when.value.trim() || null,
        every: every.value ? every.valueAsNumber : null,
        rank: rank.value ? rank.valueAsNumber : null,
        request: request.value.trim() || null,
        run: scoped.checked ? currentRun()?.name : null,
      });
      form.reset();
      form.hidden = true;
      problem.textContent = "";
    } catch (error) {
      problem.textContent = error.message;
    }
  }
  return form;
}

export function mountRules() {
  const [list, form] = [h("ul"), newRuleForm()];
  const toggle = () => {
    form.hidden = !form.hidden;
    form.elements.pattern.focus();
  };
  byId("rules").append(
    h("div.side-head", {}, h("h2", {}, "Rules"), h("button.quiet", { onclick: toggle }, "New rule")),
    form,
    list,
  );
  on("status", () => {
    const { rules } = live.status;
    form.elements.scoped.parentElement.hidden = !currentRun(); // the rule is then for every run
    show(list, [rules, rules.map(isOwn), live.idle], () => [
      rules
        .slice(-SHOWN)
        .map((rule) => [
          item(rule),
          live.idle[rule.id] && h("li.idle", {}, h("span", {}, live.idle[rule.id])),
        ]),
      rules.length > SHOWN && h("li.muted", {}, `and ${rules.length - SHOWN} older rules`),
      !rules.length && h("li.muted", {}, "None, so every gate is closed."),
    ]);
  });
}
