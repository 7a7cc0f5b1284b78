// The rows of a batch that are at fault, beside one that is not.

import { get, nullIfMissing } from "../api.js";
import { h } from "../dom.js";
import { badges, count, number, spread } from "../format.js";
import { job, tensorLink } from "../state.js";

const MOST_ROWS = 3;
const MOST_TENSORS = 4;
const FEW = 16; // values, whose range is seen at a glance
const SIDE = 176; // pixels

function picture({ width, height, rgba, low, high }, label) {
  const zoom = SIDE / Math.max(width, height);
  const canvas = h("canvas", {
    width,
    height,
    role: "img",
    "aria-label": label,
    title: `Black is ${number(low)} and white ${number(high)}. Red is NaN, and amber infinite.`,
    style: { width: `${width * zoom}px`, height: `${height * zoom}px` },
  });
  const bytes = Uint8ClampedArray.from(atob(rgba), (letter) => letter.charCodeAt(0));
  canvas.getContext("2d").putImageData(new ImageData(bytes, width, height), 0, 0);
  return canvas;
}

function values({ values: texts, start, stats }) {
  const kind = (text) => (text === "nan" ? ".nan" : /^-?inf$/.test(text) ? ".inf" : "");
  return h(
    "div.values.mono",
    {},
    start > 0 && h("span.muted", {}, `${count(start)} before`),
    texts.map((text, at) => h(`span${kind(text)}`, { title: `element ${count(start + at)}` }, text)),
    start + texts.length < stats.count &&
      h("span.muted", {}, `${count(stats.count - start - texts.length)} more`),
  );
}

const figure = (name, { row, isBad, sample }) =>
  h(
    `figure.sample${isBad ? ".bad" : ""}${sample.image ? "" : ".wide"}`,
    {},
    h(
      "figcaption",
      {},
      h(isBad ? "strong" : "span.muted", {}, isBad ? `Row ${row}` : `Row ${row}, to compare`),
      sample.stats.nan + sample.stats.pos_inf + sample.stats.neg_inf > 0 && badges(sample.stats),
      sample.stats.count > FEW && h("small.mono.muted", {}, spread(sample.stats, sample.dtype)),
    ),
    sample.image ? picture(sample.image, `Row ${row} of ${name}`) : values(sample),
  );

/** `names` are tensors that were saved at `step`, or that a held `fault` has. Rows lie along `axis`. */
export async function loadSamples({ names, samples, step, rank, axis = 0, fault }, signal) {
  let other = 0;
  while (samples.includes(other)) other++;
  const load = async (name, row) => {
    const where = { run: job().run, rank, step, name, op: "DebugEvidence", row, axis, fault };
    const sample = await get("tensor/sample", where, signal).catch((error) =>
      error.kind === "OutOfRange" ? null : nullIfMissing(error),
    );
    return sample && { row, isBad: row !== other, sample };
  };
  const tensors = [];
  // One tensor at a time, since the listener keeps the last that it has read.
  for (const name of samples.length ? names.slice(0, MOST_TENSORS) : []) {
    const rows = (
      await Promise.all([...samples.slice(0, MOST_ROWS), other].map((row) => load(name, row)))
    ).filter(Boolean);
    if (rows.length)
      tensors.push({ name, href: tensorLink({ name, step, saved: 1 }, { rank }), rows });
  }
  return tensors;
}

export const showSamples = (tensors) =>
  tensors.map(({ name, href, rows }) =>
    h(
      "div.samples",
      {},
      h("a.mono", { href }, name),
      h(
        "div",
        {},
        rows.map((row) => figure(name, row)),
      ),
    ),
  );
