// Changes to rules, and what the rules come to for one name.

import { post, request } from "./api.js";
import { attempt, h, toast } from "./dom.js";
import { health } from "./format.js";
import { addBreak, forget, isOwn } from "./session.js";
import { currentRun, job, live, refreshStatus } from "./state.js";

export const MODES = ["off", "stats", "values", "break"];
const strength = (rule) => (rule ? MODES.indexOf(rule.mode) : 0);
export const isConditional = (rule) => Boolean(rule.when) || rule.every > 1;
export const isRemovable = (rule) => !rule.attached || isOwn(rule);

/** `*` matches any text, and everything else is itself. */
export function matcher(pattern) {
  const [head, ...middle] = pattern.split("*");
  const tail = middle.pop();
  if (tail === undefined) return (name) => name === head;
  return (name) => {
    let at = head.length;
    for (const part of middle) {
      at = name.indexOf(part, at);
      if (at < 0) return false;
      at += part.length;
    }
    return at <= name.length - tail.length && name.startsWith(head) && name.endsWith(tail);
  };
}

/** What someone types into a search box, as a pattern. */
export function searchPattern(text = "") {
  const typed = text.trim();
  return typed.includes("*") ? typed : `*${typed}*`;
}

const allows = (wanted, actual) => wanted === null || wanted === actual;

export function rulesOfJob() {
  const { run, name } = currentRun() ?? {};
  return live.status.rules.filter((rule) => [null, run, name].includes(rule.run) && allows(rule.rank, job().rank));
}

/** A function from a tensor to the strongest of `rules` that matches it. */
export function strongestOf(rules) {
  const tests = rules
    .toSorted((a, b) => strength(b) - strength(a) || isConditional(a) - isConditional(b))
    .map((rule) => [rule, matcher(rule.pattern)]);
  return ({ name, slot, op }) =>
    tests.find(([rule, matches]) => matches(name) && allows(rule.slot, slot) && allows(rule.op, op))?.[0];
}

export async function addRule(rule) {
  const active = await (rule.mode === "break" ? addBreak(rule) : post("rules", rule));
  if (active.unconfirmed.length) toast(`Not yet confirmed by ${active.unconfirmed.join(", ")}.`);
  refreshStatus();
}

export async function removeRule(rule) {
  await request("DELETE", `rules/${rule.id}`);
  forget(rule);
  refreshStatus();
}

/**
 * Moves the switch of `pattern`, a name or a prefix and `*`, which stands for `tensors`.
 * Rules only ever open gates, so a wider rule can keep one open: the user is told which.
 */
export async function setGate(pattern, mode, tensors, slot) {
  const inside = matcher(pattern);
  const rules = rulesOfJob();
  const wanted = MODES.indexOf(mode);
  // Other runs may depend on a rule for all of them.
  const isInside = (rule) =>
    rule.run !== null && inside(rule.pattern) && (slot === undefined || rule.slot === slot);
  // A break rule ends with its tab, so the rules under it have to stay.
  const isOutdone = (rule) => mode !== "break" && !isConditional(rule);
  const replaced = rules.filter(
    (rule) => isRemovable(rule) && isInside(rule) && (strength(rule) > wanted || isOutdone(rule)),
  );
  const kept = rules.filter((rule) => !replaced.includes(rule));
  const always = strongestOf(kept.filter((rule) => !isConditional(rule)));
  if (tensors.some((tensor) => strength(always(tensor)) < wanted)) {
    await addRule({ pattern, mode, slot, run: currentRun().name });
  }
  await Promise.all(replaced.map(removeRule));
  const wider = tensors.map(strongestOf(kept)).find((rule) => strength(rule) > wanted);
  if (!wider) return;
  toast(
    `The rule “${wider.pattern}”${wider.run === null ? ", for every run," : ""} keeps this at ${wider.mode}.`,
    isRemovable(wider) && h("button", { onclick: attempt(() => removeRule(wider)) }, "Remove that rule"),
  );
}

/** A button that adds `rule` for the current run; nothing if no job could act on it. */
export function ruleButton(label, rule, style = "") {
  const wanted = { ...rule, run: currentRun()?.name };
  if (!currentRun()?.jobs.length) return null;
  const present = rulesOfJob().some(
    (other) =>
      other.pattern === rule.pattern && other.mode === rule.mode && other.when === (rule.when ?? null),
  );
  if (present) return h("span.waiting", {}, rule.mode === "break" ? "Will pause there" : "Gate is open");
  return h(`button.${style}`, { onclick: attempt(() => addRule(wanted)) }, label);
}

export function pauseAgainButton(finding) {
  const when = health(finding.tensor?.stats) === "inf" ? "nonfinite" : "nan";
  return ruleButton("Pause when it happens again", { pattern: finding.name, mode: "break", when }, "primary");
}

/** What `ruleButton` depends on, for `show`. */
export const gateState = () => [rulesOfJob(), Boolean(currentRun()?.jobs.length)];
