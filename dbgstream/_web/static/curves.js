// Vitals over steps: lines laid over each other, under the marks of what befell the run.

import { h, hideTip, svg, tip } from "./dom.js";
import { count, number, numbers, steps, ticks } from "./format.js";

const HEIGHT = 168;
const DIGIT = 7; // pixels
const [LEFT, RIGHT, TOP, FLOOR] = [48, 10, 20, HEIGHT - 20];
const REACH = 7; // pixels, within which the pointer is on a mark
const LEAP = 100; // a peak this many times the median would flatten the rest of a linear chart
const FEW = 30; // so few values are drawn as dots too

export const MARKS = { skip: ["–", "Skipped update"], symptom: ["!", "Symptom"], fault: ["×", "Fault"] };

const TITLES = {
  loss: "Loss",
  gradient_norm: "Gradient norm",
  learning_rate: "Learning rate",
  loss_scale: "Loss scale",
  step_seconds: "Seconds a step",
  absmax: "Largest output",
  rms: "Output RMS",
  dead: "Share of dead units",
  update_ratio: "Update over weight",
};
export const seriesTitle = (name) => (Object.hasOwn(TITLES, name) ? TITLES[name] : name);

/** Halves first: the span of two doubles can overflow. */
const scale = (low, high, from, to) => (value) =>
  low === high ? (from + to) / 2 : from + ((value / 2 - low / 2) / (high / 2 - low / 2)) * (to - from);

function valueAxis(lines) {
  const finite = Float64Array.from(lines.flatMap(({ values }) => values.filter(Number.isFinite))).sort();
  if (!finite.length) return { y: () => FLOOR, levels: [], isLog: false };
  const [low, high] = [finite[0], finite.at(-1)];
  if (!(low > 0 && high > LEAP * finite[finite.length >> 1]))
    return { y: scale(low, high, FLOOR - 2, TOP + 4), levels: ticks(low, high, 5), isLog: false };
  const place = scale(Math.log10(low), Math.log10(high), FLOOR - 2, TOP + 4);
  const levels = ticks(Math.log10(low), Math.log10(high), 5, 1).map((power) => Number(`1e${power}`));
  return { y: (value) => place(Math.log10(value)), levels, isLog: true };
}

function drawLine({ steps: at, values, color }, x, y) {
  let [line, bad, lastBad] = ["", "", -Infinity];
  values.forEach((value, i) => {
    const left = x(at[i]).toFixed(1);
    // A value that is not finite breaks the line, and leaves a tick on the axis.
    if (!Number.isFinite(value)) {
      if (Math.abs(left - lastBad) >= 1) bad += `M${(lastBad = left)} ${FLOOR - 3}v6`;
      return;
    }
    line += `${Number.isFinite(values[i - 1]) ? "L" : "M"}${left} ${y(value).toFixed(1)}h0`;
  });
  return [
    svg("path", { class: `line hue${color}`, d: line }),
    values.length <= FEW && svg("path", { class: `dots hue${color}`, d: line.replaceAll("L", "M") }),
    bad && svg("path", { class: "not-finite", d: bad }),
  ].filter(Boolean);
}

function drawMark(mark, x, marks) {
  // A skip usually shares its step with a fault, and then stands below it.
  const isBelow =
    mark.kind !== "fault" &&
    marks.some((other) => other.kind === "fault" && Math.abs(x(other.step) - x(mark.step)) < 12);
  const top = isBelow ? 20 : 7;
  return svg(
    "g",
    { class: `mark ${mark.kind}`, "data-step": mark.step, transform: `translate(${x(mark.step)} ${top})` },
    svg("line", { y1: 6, y2: FLOOR - top }),
    svg("rect", { x: -6, y: -6, width: 12, height: 12, rx: 3 }),
    svg("text", { y: 3.6, "text-anchor": "middle" }, MARKS[mark.kind][0]),
  );
}

function describe(lines, step, near) {
  const readings = lines
    .filter((line) => line.steps.length)
    .map((line) => {
      const i = line.steps.reduce(
        (best, at, j) => (Math.abs(at - step) <= Math.abs(line.steps[best] - step) ? j : best),
        0,
      );
      return [
        h(`span.key.hue${line.color}`),
        lines.length > 1 && `${line.label}: `,
        `${number(line.values[i])} at step ${count(line.steps[i])}`,
      ];
    });
  return [
    ...readings.map((parts) => h("span", {}, parts)),
    ...near.slice(0, 4).map((mark) => {
      const many = mark.count > 1 ? ` (${count(mark.count)} steps)` : "";
      return `${MARKS[mark.kind][1]}${mark.whose ?? ""}, ${steps(mark.step, mark.last_step + 1)}${many}: ${mark.text}`;
    }),
  ];
}

/** The first and the last step of some lines and marks. */
export function stepsOf(lines, marks) {
  let [first, last] = [Infinity, -Infinity];
  for (const step of [...lines.flatMap((line) => line.steps), ...marks.map((mark) => mark.step)])
    [first, last] = [Math.min(first, step), Math.max(last, step)];
  return [first, last];
}

/**
 * A line has `label`, `color` (0 to 7), `steps` and `values`. `zoom(first, last)` answers a
 * drag, and `pick(mark)` a click on a mark.
 */
export function curveFigure(name, lines, { marks, range: [first, last], width, zoom, pick }) {
  const { y, levels, isLog } = valueAxis(lines);
  const labels = numbers(levels);
  const margin = Math.max(LEFT, ...labels.map(({ length }) => length * DIGIT + 6));
  const x = scale(first, last, margin + 6, width - RIGHT - 6);
  const stepAt = scale(margin + 6, width - RIGHT - 6, first, last);
  const pointer = svg("rect", { class: "pointer", y: TOP - 6, height: FLOOR - TOP + 6, width: 0 });
  const chart = svg(
    "svg",
    { class: "chart curves", width, height: HEIGHT, role: "img", "aria-label": seriesTitle(name) },
    levels.map((level, i) => [
      svg("line", { class: "rule", x1: margin, x2: width - RIGHT, y1: y(level), y2: y(level) }),
      svg("text", { x: margin - 5, y: y(level) + 3.5, "text-anchor": "end" }, labels[i]),
    ]),
    ticks(first, last, Math.max(Math.floor(width / 75), 2), 1).map((step) =>
      svg(
        "text",
        { x: Math.min(x(step), width - 3.2 * count(step).length), y: HEIGHT - 4, "text-anchor": "middle" },
        count(step),
      ),
    ),
    pointer,
    lines.toReversed().map((line) => drawLine(line, x, y)),
    Object.keys(MARKS).map((kind) =>
      marks.filter((mark) => mark.kind === kind).map((mark) => drawMark(mark, x, marks)),
    ),
  );

  let anchor = null;
  const leftOf = (event) =>
    Math.min(Math.max(event.clientX - chart.getBoundingClientRect().left, margin), width - RIGHT);
  const near = (left) => marks.filter((mark) => Math.abs(x(mark.step) - left) <= REACH);
  const target = (left) =>
    near(left)
      .filter((mark) => mark.kind === "fault")
      .sort((a, b) => Math.abs(x(a.step) - left) - Math.abs(x(b.step) - left))[0];
  chart.addEventListener("pointermove", (event) => {
    const left = leftOf(event);
    pointer.setAttribute("x", Math.min(left, anchor ?? left));
    pointer.setAttribute("width", Math.max(Math.abs(left - (anchor ?? left)), 1));
    chart.classList.toggle("pickable", Boolean(target(left)));
    tip(event.clientX, event.clientY, describe(lines, stepAt(left), near(left)));
  });
  chart.addEventListener("pointerleave", () => {
    pointer.setAttribute("width", 0);
    hideTip();
  });
  chart.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    chart.setPointerCapture(event.pointerId);
    anchor = leftOf(event);
  });
  chart.addEventListener("pointerup", (event) => {
    if (anchor === null) return;
    const [from, to] = [anchor, leftOf(event)].sort((a, b) => a - b);
    anchor = null;
    if (to - from > 5)
      zoom?.(Math.max(Math.floor(stepAt(from)), first), Math.min(Math.ceil(stepAt(to)), last));
    else if (target(to)) pick(target(to));
  });

  const remarks = [isLog && "log scale", lines.some((line) => line.thinned) && "thinned to extremes"].filter(
    Boolean,
  );
  return h(
    "figure",
    { style: { width: `${width}px` } },
    h(
      "figcaption",
      {},
      h("span", { title: name }, seriesTitle(name)),
      h("strong.mono", { title: "The last value" }, number(lines[0].values.at(-1))),
      h("small.muted", {}, remarks.join(", ")),
    ),
    chart,
  );
}

/** The listener's series, whose NaNs are text, as a line. */
export const lineOf = (series, label = "", color = 0) => ({
  ...series,
  label,
  color,
  values: series.values.map(Number),
});

/** The width of each of up to three figures in a row. */
export function figureWidth(total, figures) {
  const across = Math.max(Math.min(figures, 3, Math.floor(total / 250)), 1);
  return Math.floor((total - 12 * (across - 1)) / across);
}
