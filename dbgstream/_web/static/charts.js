// Statistics over steps, and the histogram of one value.

import { hideTip, svg, tip } from "./dom.js";
import { count, number, steps, ticks } from "./format.js";

const HEIGHT = 170;
const [LEFT, RIGHT, TOP, BOTTOM] = [52, 12, 18, 22];
const FLOOR = HEIGHT - BOTTOM;

/** Halves first: the span of two doubles can overflow. */
const scale = (low, high, from, to) => (value) =>
  low === high ? (from + to) / 2 : from + ((value / 2 - low / 2) / (high / 2 - low / 2)) * (to - from);

function frame(label, width, xTicks, yTicks, ...marks) {
  return svg(
    "svg",
    { class: "chart", width, height: HEIGHT, role: "img", "aria-label": label },
    yTicks.map(([y, text]) => [
      svg("line", { class: "rule", x1: LEFT, x2: width - RIGHT, y1: y, y2: y }),
      svg("text", { x: LEFT - 6, y: y + 3.5, "text-anchor": "end" }, text),
    ]),
    xTicks.map(([x, text]) => svg("text", { x, y: HEIGHT - 6, "text-anchor": "middle" }, text)),
    marks,
  );
}

/** Calls back with the one of `places` that is nearest to the pointer. */
function follow(chart, places, describe, pick) {
  const nearest = (event) => {
    const distances = places.map((x) => Math.abs(event.clientX - chart.getBoundingClientRect().left - x));
    return distances.indexOf(Math.min(...distances));
  };
  chart.addEventListener("pointermove", (event) =>
    tip(event.clientX, event.clientY, describe(nearest(event))),
  );
  chart.addEventListener("pointerleave", hideTip);
  if (pick) chart.addEventListener("click", (event) => pick(nearest(event)));
  chart.classList.toggle("pickable", Boolean(pick));
  return chart;
}

/** The listener's columns of a series, as one object a bucket. */
export const bucketsOf = (series) =>
  series.first_step.map((_, i) =>
    Object.fromEntries(
      Object.entries(series).map(([field, column]) => [field, column[i] && Number(column[i])]),
    ),
  );

const linearTicks = (low, high) => ticks(low, high, 5).map((value) => [value, number(value)]);

/** For ends that are logarithms: powers of ten, or round numbers where too few of those fit. */
const logTicks = (low, high) =>
  high - low > 2
    ? ticks(low, high, 5, 1).map((power) => [power, number(10 ** power)])
    : ticks(10 ** low, 10 ** high, 4).map((value) => [Math.log10(value), number(value)]);

/** The range and the mean, or with `logarithmic` the largest magnitude. */
export function seriesChart(buckets, { width, current, logarithmic, pick }) {
  const [low, middle, high] = logarithmic
    ? Array(3).fill(({ absmax }) => Math.log10(absmax))
    : ["min", "mean", "max"].map((field) => (bucket) => bucket[field]);
  const isDrawn = (bucket) => Number.isFinite(middle(bucket));
  const drawn = buckets.filter(isDrawn);
  const [bottom, top] = [Math.min(...drawn.map(low)), Math.max(...drawn.map(high))];
  const [first, last] = [buckets[0].first_step, buckets.at(-1).last_step];
  const x = scale(first, last, LEFT + 6, width - RIGHT - 6);
  const y = scale(bottom, top, FLOOR, TOP + 2);
  const at = (bucket) => x((bucket.first_step + bucket.last_step) / 2);
  const points = (stretch, field) => stretch.map((bucket) => `${at(bucket)},${y(field(bucket))}`);

  // A step with nothing finite breaks the line.
  const stretches = [[]];
  for (const bucket of buckets) isDrawn(bucket) ? stretches.at(-1).push(bucket) : stretches.push([]);
  const flags = (kind, glyph, test) =>
    buckets
      .filter(test)
      .map((bucket) =>
        svg(
          "g",
          { class: kind, transform: `translate(${at(bucket)} 7)` },
          svg("line", { y1: 6, y2: FLOOR - 7 }),
          svg("rect", { x: -6, y: -6, width: 12, height: 12, rx: 2 }),
          svg("text", { y: 3.5, "text-anchor": "middle" }, glyph),
        ),
      );

  const chart = frame(
    "Statistics over steps",
    width,
    ticks(first, last, Math.floor(width / 90), 1).map((step) => [x(step), count(step)]),
    drawn.length
      ? (logarithmic ? logTicks : linearTicks)(bottom, top).map(([value, text]) => [y(value), text])
      : [],
    flags("inf", "∞", (bucket) => bucket.pos_inf + bucket.neg_inf),
    flags("nan", "×", (bucket) => bucket.nan),
    stretches
      .filter((stretch) => stretch.length)
      .map((stretch) => [
        svg("polygon", {
          class: "band",
          points: [...points(stretch, high), ...points(stretch, low).reverse()].join(" "),
        }),
        svg("path", { class: "line", d: `M${points(stretch, middle).join("L")}h0` }),
      ]),
    current >= first &&
      current <= last &&
      svg("line", { class: "now", x1: x(current), x2: x(current), y1: TOP - 4, y2: FLOOR }),
  );
  return follow(chart, buckets.map(at), (i) => describeBucket(buckets[i]), pick && ((i) => pick(buckets[i])));
}

function describeBucket(bucket) {
  const infinite = bucket.pos_inf + bucket.neg_inf;
  return [
    steps(bucket.first_step, bucket.last_step + 1),
    ["max", "mean", "min", "std"]
      .filter((field) => field in bucket)
      .map((field) => `${field} ${number(bucket[field])}`),
    `largest magnitude ${number(bucket.absmax)}`,
    bucket.nan > 0 && `${count(bucket.nan)} NaN`,
    infinite > 0 && `${count(infinite)} infinite`,
  ];
}

export function histogramChart({ edges, counts }, width) {
  const [low, high, most] = [edges[0], edges.at(-1), Math.max(...counts)];
  const x = scale(low, high, LEFT + 4, width - RIGHT - 4);
  const y = scale(0, most, FLOOR, TOP);
  const chart = frame(
    "Histogram",
    width,
    // Room for five is what makes sure of two.
    ticks(low, high, Math.max(Math.floor(width / 70), 5)).map((value) => [x(value), number(value)]),
    ticks(0, most, 4, 1).map((value) => [y(value), number(value)]),
    counts.map((amount, i) => {
      const height = amount && Math.max(FLOOR - y(amount), 1.5); // a lone outlier stays visible
      const wide = low === high ? 8 : Math.max(x(edges[i + 1]) - x(edges[i]) - 1, 1);
      return svg("rect", { class: "bar", x: x(edges[i]), y: FLOOR - height, width: wide, height });
    }),
  );
  const centres = counts.map((_, i) => (x(edges[i]) + x(edges[i + 1])) / 2);
  return follow(chart, centres, (i) => [
    `${number(edges[i])} to ${number(edges[i + 1])}`,
    `${count(counts[i])} values`,
  ]);
}
