// Statistics over steps, and the histogram of one value.

import { hideTip, svg, tip } from "./dom.js";
import { count, number, numbers, steps, ticks } from "./format.js";

const HEIGHT = 170;
const [LEFT, RIGHT, TOP, BOTTOM] = [52, 12, 18, 22];
const DIGIT_WIDTH = 7;
const FLOOR = HEIGHT - BOTTOM;

/** Halves first: the span of two doubles can overflow. */
const scale = (low, high, from, to) => (value) =>
  low === high ? (from + to) / 2 : from + ((value / 2 - low / 2) / (high / 2 - low / 2)) * (to - from);

/** [value, text] for each of `values`. */
const labelled = (values) => numbers(values).map((text, i) => [values[i], text]);
const widest = (labels) => DIGIT_WIDTH * Math.max(0, ...labels.map(([, text]) => text.length));

/** The margin that shows these labels whole: a number that is cut off is another number. */
const marginFor = (labels) => Math.max(LEFT, widest(labels) + 8);

function frame(label, width, xTicks, yTicks, ...marks) {
  const left = marginFor(yTicks);
  const inside = (x, text) => {
    const half = (DIGIT_WIDTH * text.length) / 2;
    return Math.min(Math.max(x, half), width - half);
  };
  return svg(
    "svg",
    { class: "chart", width, height: HEIGHT, role: "img", "aria-label": label },
    yTicks.map(([y, text]) => [
      svg("line", { class: "rule", x1: left, x2: width - RIGHT, y1: y, y2: y }),
      svg("text", { x: left - 6, y: y + 3.5, "text-anchor": "end" }, text),
    ]),
    xTicks.map(([x, text]) => svg("text", { x: inside(x, text), y: HEIGHT - 6, "text-anchor": "middle" }, text)),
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

const linearTicks = (low, high) => labelled(ticks(low, high, 5));

/** For ends that are logarithms: powers of ten, or round numbers where too few of those fit. */
const logTicks = (low, high) =>
  high - low > 2
    ? ticks(low, high, 5, 1).map((power) => [power, number(10 ** power)])
    : labelled(ticks(10 ** low, 10 ** high, 4)).map(([value, text]) => [Math.log10(value), text]);

/** The range and the mean, or with `logarithmic` the largest magnitude. */
export function seriesChart(buckets, { width, current, logarithmic, pick }) {
  const [low, middle, high] = logarithmic
    ? Array(3).fill(({ absmax }) => Math.log10(absmax))
    : ["min", "mean", "max"].map((field) => (bucket) => bucket[field]);
  const isDrawn = (bucket) => Number.isFinite(middle(bucket));
  const drawn = buckets.filter(isDrawn);
  const [bottom, top] = [Math.min(...drawn.map(low)), Math.max(...drawn.map(high))];
  const [first, last] = [buckets[0].first_step, buckets.at(-1).last_step];
  const levels = drawn.length ? (logarithmic ? logTicks : linearTicks)(bottom, top) : [];
  const x = scale(first, last, marginFor(levels) + 6, width - RIGHT - 6);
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
    levels.map(([value, text]) => [y(value), text]),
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
  const [max, mean, min] = numbers([bucket.max, bucket.mean, bucket.min]);
  return [
    steps(bucket.first_step, bucket.last_step + 1),
    Object.entries({ max, mean, min, std: number(bucket.std) })
      .filter(([field]) => field in bucket)
      .map((fact) => fact.join(" ")),
    `largest magnitude ${number(bucket.absmax)}`,
    bucket.nan > 0 && `${count(bucket.nan)} NaN`,
    infinite > 0 && `${count(infinite)} infinite`,
  ];
}

export function histogramChart({ edges, counts }, width) {
  const [low, high, most] = [edges[0], edges.at(-1), Math.max(...counts)];
  const levels = labelled(ticks(0, most, 4, 1));
  // Room for five is what makes sure of two.
  const marks = labelled(ticks(low, high, Math.max(Math.floor(width / 70), 5)));
  const x = scale(low, high, marginFor(levels) + 4, width - RIGHT - 4);
  const y = scale(0, most, FLOOR, TOP);
  const every = marks.length > 1 ? Math.ceil((widest(marks) + 8) / (x(marks[1][0]) - x(marks[0][0]))) : 1;
  const chart = frame(
    "Histogram",
    width,
    marks.filter((_, i) => i % every === 0).map(([value, text]) => [x(value), text]),
    levels.map(([value, text]) => [y(value), text]),
    counts.map((amount, i) => {
      const height = amount && Math.max(FLOOR - y(amount), 1.5); // a lone outlier stays visible
      const wide = low === high ? 8 : Math.max(x(edges[i + 1]) - x(edges[i]) - 1, 1);
      return svg("rect", { class: "bar", x: x(edges[i]), y: FLOOR - height, width: wide, height });
    }),
  );
  const centres = counts.map((_, i) => (x(edges[i]) + x(edges[i + 1])) / 2);
  return follow(chart, centres, (i) => [
    numbers([edges[i], edges[i + 1]]).join(" to "),
    `${count(counts[i])} values`,
  ]);
}
