// Numbers and tensors as short text. JSON carries NaN and the infinities as strings.

import { h } from "./dom.js";

export function number(value) {
  if (value === null || value === undefined) return "–";
  const x = Number(value);
  if (!Number.isFinite(x)) return Number.isNaN(x) ? "NaN" : x > 0 ? "+∞" : "−∞";
  const size = Math.abs(x);
  if (size && (size < 1e-3 || size >= 1e5)) return x.toExponential(2).replace(/\.?0*e\+?/, "e");
  return Number.isInteger(x) ? String(x) : String(Number(x.toPrecision(4)));
}

export const count = (n) => n.toLocaleString("en-US");
export const counted = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

/** From `start` up to, but without, `stop`. */
export const steps = (start, stop) =>
  stop - start > 1 ? `steps ${count(start)} to ${count(stop - 1)}` : `step ${count(start)}`;

export const signature = ({ dtype, shape }) => (shape ? `${dtype}[${shape.join(", ")}]` : dtype);

/** What sets a tensor apart from others of its name. */
export const suffix = ({ slot, op }) =>
  (Number(slot) ? `:${slot}` : "") + (op && op !== "DebugIdentity" ? ` (${op})` : "");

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
export const spread = (stats) =>
  stats && !Number.isNaN(Number(stats.min))
    ? [...new Set([stats.min, stats.max])].map(number).join(" to ")
    : "";

/** About `most` round numbers from `low` to `high`. */
export function ticks(low, high, most, smallest = 0) {
  const rough = Math.max(high / most - low / most, smallest);
  if (!(rough > 0)) return [low];
  const unit = 10 ** Math.floor(Math.log10(rough));
  const gap = unit * [1, 2, 5, 10].find((times) => unit * times >= rough);
  const first = Math.ceil(low / gap);
  return Array.from(
    { length: Math.min(Math.floor(high / gap) - first + 1, most + 1) },
    (_, i) => (first + i) * gap,
  );
}
