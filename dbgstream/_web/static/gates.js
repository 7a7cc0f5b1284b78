// Changes to rules, and what the rules come to for one name.

import { nullIfMissing, post, request } from "./api.js";
import { attempt, h, toast } from "./dom.js";
import { addBreak, forget, isOwn } from "./session.js";
import { currentRun, job, live, refreshStatus } from "./state.js";

export const MODES = ["off", "stats", "values", "break"];
const MOST_NAMED = 3;
const strength = (rule) => (rule ? MODES.indexOf(rule.mode) : 0);
export const isConditional = (rule) => Boolean(rule.when || rule.request) || rule.every > 1;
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
export const searchPattern = (text = "") => `*${text.trim()}*`.replace(/\*+/g, "*");

const allows = (wanted, actual) => wanted === null || wanted === actual;

export function rulesOfJob() {
  const [run, rank] = [currentRun()?.name, job().rank];
  return live.status.rules.filter((rule) => allows(rule.run, run) && allows(rule.rank, rank));
}

/** A function from a tensor to the strongest of `rules` that matches it. */
export function strongestOf(rules) {
  const tests = rules
    .toSorted((a, b) => strength(b) - strength(a) || isConditional(a) - isConditional(b))
    .map((rule) => [rule, matcher(rule.pattern)]);
  return ({ name, slot, op }) =>
    tests.find(([rule, matches]) => matches(name) && allows(rule.slot, slot) && allows(rule.op, op))?.[0];
}

const FIELDS = ["pattern", "mode", "when", "every", "slot", "op", "run", "rank", "request"];
const isAlike = (one, other) => FIELDS.every((field) => (one[field] ?? null) === (other[field] ?? null));

let changing = Promise.resolve();

/** Each change is planned from what the one before it has left, however fast the user clicks. */
const inTurn =
  (change) =>
  (...args) => {
    const done = changing.then(() => change(...args));
    changing = done.catch(() => {});
    return done;
  };

/** The status is brought up to date at once, because the next change may not wait for it. */
function amend(gone, ...added) {
  live.status.rules = [...live.status.rules.filter(({ id }) => id !== gone.id), ...added];
  refreshStatus();
}

async function remove(rule) {
  await request("DELETE", `rules/${rule.id}`).catch(nullIfMissing);
  forget(rule);
  amend(rule);
}

async function add(rule) {
  const twinOf = (wanted) =>
    live.status.rules.find((other) => other.id !== wanted.id && isRemovable(other) && isAlike(other, wanted));
  if (twinOf(rule)) return;
  const active = await (rule.mode === "break" ? addBreak(rule) : post("rules", rule));
  if (twinOf(active)) return remove(active); // the same, but spelled in another way
  if (active.unconfirmed.length) toast(`Not yet confirmed by ${active.unconfirmed.join(", ")}.`);
  amend(active, active);
}

export const [addRule, removeRule] = [add, remove].map(inTurn);

/** Names the rules that keep a gate more open than its switch was set, and offers to remove them. */
function tellObstacles(rules) {
  const sentences = rules.slice(0, MOST_NAMED).map((rule) => {
    const scope = [rule.run === null && "every run", rule.rank !== null && `rank ${rule.rank}`].filter(
      Boolean,
    );
    const terms = [
      rule.when && ` when ${rule.when}`,
      rule.every > 1 && ` every ${rule.every} steps`,
      rule.request && ` in requests ${rule.request}`,
    ].filter(Boolean);
    const whose = scope.length ? `, for ${scope.join(" and ")},` : "";
    return `The rule “${rule.pattern}”${whose} keeps this at ${rule.mode}${terms.join("")}.`;
  });
  if (rules.length > MOST_NAMED) sentences.push(`So do ${rules.length - MOST_NAMED} more.`);
  const removable = rules.filter(isRemovable);
  const label = removable.length > 1 ? `Remove those ${removable.length} rules` : "Remove that rule";
  const onclick = attempt(() => Promise.all(removable.map((rule) => removeRule(rule))));
  toast(sentences.join(" "), removable.length > 0 && h("button", { onclick }, label));
}

/**
 * Moves the switch of `tensors` on all ranks. Each of `patterns` is a name, or a prefix and `*`.
 * Rules only ever open gates, so another rule can keep one open: the user is told which.
 */
export function setGate(patterns, mode, tensors, slot) {
  return moveSwitch(currentRun().name, job().rank, patterns, mode, tensors, slot);
}

const moveSwitch = inTurn(async (run, rank, patterns, mode, tensors, slot) => {
  const rules = live.status.rules.filter((rule) => allows(rule.run, run));
  const wanted = MODES.indexOf(mode);
  const fresh = patterns.map((pattern) => ({ pattern, mode, slot, run }));
  // Other runs may depend on a rule for all of them.
  const isInside = (rule) =>
    rule.run !== null &&
    patterns.some((pattern) => matcher(pattern)(rule.pattern)) &&
    (slot === undefined || rule.slot === slot);
  const shown = tensors.map(strongestOf(rules.filter((rule) => allows(rule.rank, rank))));
  const wasShown = (rule) =>
    patterns.includes(rule.pattern) &&
    shown.includes(rule) &&
    shown.every((other) => other?.mode === rule.mode && isConditional(other));
  // A condition goes only if it is what the switch showed. A break rule ends with its tab, so
  // the rules under it have to stay.
  const isOutdone = (rule) =>
    isConditional(rule) ? strength(rule) > wanted && wasShown(rule) : mode !== "break";
  const replaced = rules.filter(
    (rule) =>
      isRemovable(rule) && isInside(rule) && isOutdone(rule) && !fresh.some((one) => isAlike(rule, one)),
  );
  const kept = rules.filter((rule) => !replaced.includes(rule));
  // What another client holds open closes when it leaves.
  const isLasting = (rule) => (mode === "break" ? isOwn(rule) : !rule.attached);
  const always = strongestOf(
    kept.filter((rule) => isLasting(rule) && !isConditional(rule) && rule.rank === null),
  );
  const closed = tensors.filter((tensor) => strength(always(tensor)) < wanted).map(({ name }) => name);
  for (const rule of fresh) if (closed.some(matcher(rule.pattern))) await add(rule);
  await Promise.all(replaced.map(remove));
  const obstacles = kept.filter((rule) => strength(rule) > wanted && tensors.some(strongestOf([rule])));
  if (obstacles.length) tellObstacles(obstacles);
});

/** A button that adds `rule` for the current run; nothing if no job could act on it. */
export function ruleButton(label, rule, style = "") {
  const wanted = { ...rule, run: currentRun()?.name };
  if (!currentRun()?.jobs.length) return null;
  // One with a period or a request, or another client's, does not keep the button's promise.
  const present = rulesOfJob().find(
    (other) => isRemovable(other) && isAlike(other, { ...rule, run: other.run, rank: other.rank }),
  );
  if (live.idle[present?.id])
    return h("span.waiting.idle", {}, `This rule does nothing so far. ${live.idle[present.id]}`);
  if (present) return h("span.waiting", {}, rule.mode === "break" ? "Will pause there" : "Gate is open");
  return h(`button.${style}`, { onclick: attempt(() => addRule(wanted)) }, label);
}

/** What `ruleButton` depends on, for `show`. */
export const gateState = () => [rulesOfJob(), live.idle, Boolean(currentRun()?.jobs.length)];
