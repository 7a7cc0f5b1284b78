// Numbers and tensors as short text. JSON carries NaN and the infinities as strings.

import { h } from "./dom.js";

const LONGEST_WHOLE = 1e10; // covers 32-bit integers; every larger float32 is whole by chance
const MOST_DIGITS = 17;

function rounded(x, digits) {
  const size = Math.abs(x);
  if (size && (size < 1e-3 || size >= 1e5)) return x.toExponential(digits - 2).replace(/\.?0*e\+?/, "e");
  return String(size >= 10 ** digits ? Math.round(x) : Number(x.toPrecision(digits)));
}

function withDigits(value, digits) {
  if (value === null || value === undefined) return "–";
  const x = Number(value);
  if (Number.isNaN(x)) return "NaN";
  if (!Number.isFinite(x)) return x > 0 ? "+∞" : "−∞";
  const text = rounded(x, digits);
  const isWhole = Number.isInteger(x) && Math.abs(x) < LONGEST_WHOLE;
  return isWhole && (Number(text) !== x || text.length >= String(x).length) ? String(x) : text;
}

/** Three or four digits. A whole number, such as a token's id, is never rounded. */
export const number = (value) => withDigits(value, 4);

/** Three digits at most, for a small cell. */
export const brief = (value) => rounded(Number(value.toPrecision(3)), 4);

/** Numbers that stand side by side, such as ticks, with the digits that it takes to tell them apart. */
export function numbers(values) {
  const finite = [...new Set(values.map(Number).filter(Number.isFinite))].sort((a, b) => a - b);
  const slack = Math.min(...finite.slice(1).map((x, i) => x / 100 - finite[i] / 100));
  let digits = 4;
  while (digits <= MOST_DIGITS && finite.some((x) => Math.abs(withDigits(x, digits) - x) > slack)) digits++;
  return values.map((value) => withDigits(value, digits));
}

/** Elements of a tensor, such as its extremes. Integers keep all the digits that JSON carries. */
export function elements(values, dtype = "") {
  const isExact = dtype.includes("int") && values.every(Number.isSafeInteger);
  return isExact ? values.map(String) : numbers(values);
}

export const count = (n) => n.toLocaleString("en-US");
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** From `start` up to, but without, `stop`. */
export const steps = (start, stop) =>
  stop - start > 1 ? `steps ${count(start)} to ${count(stop - 1)}` : `step ${count(start)}`;

export const signature = ({ dtype, shape }) => (shape ? `${dtype}[${shape.join(", ")}]` : dtype);

/** What sets a tensor apart from others of its name. */
export const suffix = ({ slot, op }) =>
  (Number(slot) ? `:${slot}` : "") + (op && op !== "DebugIdentity" ? ` (${op === "DebugEvidence" ? "saved" : op})` : "");

export const title = (tensor) => tensor.name + suffix(tensor);

export const infinities = (stats) => stats.neg_inf + stats.pos_inf;

/** "nan", "inf", "finite", or "unknown" without statistics. */
export const health = (stats) =>
  !stats ? "unknown" : stats.nan ? "nan" : infinities(stats) ? "inf" : "finite";

export function badges(stats) {
  if (!stats) return null;
  return [
    stats.nan > 0 && h("span.badge.nan", {}, `${count(stats.nan)} NaN`),
    infinities(stats) > 0 && h("span.badge.inf", {}, `${count(infinities(stats))} infinite`),
    health(stats) === "finite" && h("span.badge.finite", {}, "finite"),
  ];
}

/** The range of the finite values, if there are any. */
export const spread = (stats, dtype) =>
  stats && !Number.isNaN(Number(stats.min))
    ? elements([...new Set([stats.min, stats.max])], dtype).join(" to ")
    : "";

/** About `most` round numbers from `low` to `high`. */
export function ticks(low, high, most, smallest = 0) {
  const rough = Math.max(high / most - low / most, smallest);
  if (!(rough > 0)) return [low];
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((times) => unit * times >= rough);
  const first = Math.ceil(low / gap);
  const length = Math.min(Math.floor(high / gap) - first + 1, most + 1);
  // Neighbours coincide in a range that is as narrow as a double's precision.
  return [...new Set(Array.from({ length }, (_, i) => (first + i) * gap))];
}
