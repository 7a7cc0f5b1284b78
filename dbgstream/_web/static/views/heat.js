// The heat map of one value, with a selector for the slice on show.

import { get, nullIfMissing } from "../api.js";
import { Cells } from "../cells.js";
import { legend, ramp } from "../colors.js";
import { card, h, select, show, toast } from "../dom.js";
import { brief, count, infinities, number, ticks } from "../format.js";
import { aimEditor } from "../pauses.js";
import { adjust, momentOf, place } from "../state.js";

const HEIGHT = 380; // pixels
const ROW_AXIS = 52;
const SMALLEST_CELL = 3;
const [TEXT_WIDTH, TEXT_HEIGHT] = [44, 15]; // of a cell with room for its number
const DIGIT_WIDTH = 6;
const [MOST_CHANNELS, SMALLEST_IMAGE] = [4, 8];
const NARROW = 0.1; // a range, as a share of the largest magnitude
const NEARBY = 12; // elements on each side, when going to one

const spanText = ([start, stop]) => (stop - start === 1 ? String(start) : `${start}:${stop}`);

/** Round indices along an axis, about `apart` pixels from each other. */
function indexLabels(edges, cell, side, apart) {
  const [start, stop, length] = [edges[0], edges.at(-1), (edges.length - 1) * cell];
  return ticks(start, stop - 1, Math.ceil(length / apart), 1).map((index) =>
    h("span", { style: { [side]: `${((index - start + 0.5) / (stop - start)) * length}px` } }, String(index)),
  );
}

/** The rows and columns of a new picture: the last two axes with a length, less an image's channels. */
function usualAxes(shape) {
  const rank = shape.length;
  if (rank < 2) return [undefined, rank ? 0 : undefined];
  const [height, width, channels] = shape.slice(-3);
  if (channels <= MOST_CHANNELS && Math.min(height, width) >= SMALLEST_IMAGE) return [rank - 3, rank - 2];
  return shape
    .map((_, axis) => axis)
    .sort((a, b) => (shape[a] > 1) - (shape[b] > 1) || a - b)
    .slice(-2)
    .sort((a, b) => a - b);
}

/** The slice on show: the two axes of the picture, and a [start, stop] for every axis. */
function sliceOf({ event: { shape }, nonfinite }) {
  const chosen = place().axes?.split(",").map(Number);
  const axes = chosen?.every((axis) => axis < shape.length) ? chosen : usualAxes(shape);
  const given =
    place()
      .box?.split(",")
      .map((text) => text.split(":").map(Number)) ?? [];
  const spans = shape.map((size, axis) => {
    const [start, stop = start + 1] = given[axis] ?? [];
    if (start >= 0 && start < stop && stop <= size) return [start, stop];
    const index = nonfinite[0]?.index[axis] ?? 0; // open on the slice with the trouble
    return axes.includes(axis) ? [0, size] : [index, index + 1];
  });
  return { axes, spans };
}

export function heatCard() {
  let tensor, moment, slice, grid, drawn;
  const boxOf = (spans) => ({ box: spans.map(spanText).join() });
  // Zooming stays at this event: what the user has spotted may be gone at the next.
  const moveTo = (spans) => adjust({ ...boxOf(spans), ...(!place().pause && moment) });

  /** The spans of a block of cells. */
  const spansOf = (top, left, bottom, right) =>
    slice.spans.map((span, axis) =>
      axis === slice.axes[0]
        ? [grid.row_edges[top], grid.row_edges[bottom + 1]]
        : axis === slice.axes[1]
          ? [grid.column_edges[left], grid.column_edges[right + 1]]
          : span,
    );

  /** Spans that show the neighbourhood of `spans` in the picture's axes. */
  const around = (spans) =>
    spans.map(([start, stop], axis) =>
      slice.axes.includes(axis)
        ? [Math.max(start - NEARBY, 0), Math.min(stop + NEARBY, tensor.event.shape[axis])]
        : [start, stop],
    );

  const cells = new Cells("Heat map", {
    describe(row, column) {
      const index = `[${spansOf(row, column, row, column).map(spanText).join(", ")}]`;
      if (grid.text) return [index, h("strong", {}, grid.text[row][column])];
      const value = Number(grid.values[row][column]);
      return [
        index,
        h("strong", {}, Number.isFinite(value) ? `largest: ${value}` : `holds ${number(value)}`),
        "Click to zoom in.",
      ];
    },
    pick(row, column) {
      const spans = spansOf(row, column, row, column);
      const folded = spans.some(([start, stop], axis) => stop - start > 1 && !slice.axes.includes(axis));
      if (folded) toast("This cell folds several slices. Turn off “all” to see single values.");
      else if (!grid.text) moveTo(around(spans));
      else
        aimEditor(
          place().pause,
          spans.map(([start]) => start),
          grid.text[row][column],
        );
    },
    zoom: (...block) =>
      moveTo(
        block.length
          ? spansOf(...block)
          : slice.spans.map((span, axis) =>
              slice.axes.includes(axis) ? [0, tensor.event.shape[axis]] : span,
            ),
      ),
  });

  const [tools, selector, positions, footer] = [
    h("div.row"),
    h("div.row.slicer"),
    h("div.row.positions"),
    h("div.card-foot"),
  ];
  const [rowAxis, columnAxis] = [h("div.row-axis"), h("div.axis")];
  const element = card(
    "Values",
    tools,
    selector,
    h("div.map.heat", {}, rowAxis, cells.element, h("span"), columnAxis),
    footer,
    positions,
  );
  element.hidden = true;

  function indexPicker(axis, size) {
    const [start, stop] = slice.spans[axis];
    const set = (span) => {
      const spans = slice.spans.with(axis, span);
      if (place().step === undefined) adjust(boxOf(spans));
      else moveTo(spans);
    };
    const oninput = ({ target }) =>
      target.validity.valid && target.value && set([target.valueAsNumber, target.valueAsNumber + 1]);
    const limits = { min: 0, max: size - 1, value: start, disabled: stop - start > 1, oninput };
    return h(
      "span.row",
      {},
      h("span.muted", {}, `Axis ${axis}`),
      h("input", { ...limits, type: "range", "aria-label": `Slide axis ${axis}` }),
      h("input.mono", { ...limits, type: "number", "aria-label": `Index on axis ${axis}` }),
      h(
        "label.check",
        { title: "Show the worst value of all slices" },
        h("input", {
          type: "checkbox",
          checked: stop - start > 1,
          "aria-label": `All of axis ${axis}`,
          onchange: ({ target }) => set([0, target.checked ? size : 1]),
        }),
        `all ${count(size)}`,
      ),
    );
  }

  function axisPicker(side, label) {
    const options = tensor.event.shape.map((size, axis) => [axis, `axis ${axis} (${count(size)})`]);
    return h(
      "label",
      {},
      h("span.muted", {}, label),
      select(label, options, slice.axes[side], (text) => {
        const axes =
          slice.axes[1 - side] === Number(text)
            ? slice.axes.toReversed()
            : slice.axes.with(side, Number(text));
        adjust({ axes: axes.join(), box: null });
      }),
    );
  }

  function drawControls() {
    const { shape, stats } = tensor.event;
    const zoomed = slice.axes.some(
      (axis) => axis !== undefined && slice.spans[axis][1] - slice.spans[axis][0] < shape[axis],
    );
    show(tools, [shape, slice, zoomed], () => [
      shape.length >= 2 && [axisPicker(0, "Rows"), axisPicker(1, "Columns")],
      h("code", {}, `[${slice.spans.map(spanText).join(", ")}]`),
      zoomed && h("button", { onclick: () => cells.zoom() }, "Reset zoom"),
    ]);
    // Not rebuilt for a new index: that would drop a slider in mid-drag.
    show(selector, [shape, slice.axes, slice.spans.map(([start, stop]) => stop - start > 1)], () =>
      shape.map((size, axis) => size > 1 && !slice.axes.includes(axis) && indexPicker(axis, size)),
    );
    const indices = slice.spans.filter((_, axis) => shape[axis] > 1 && !slice.axes.includes(axis));
    selector.querySelectorAll("input:not([type=checkbox])").forEach((input, i) => {
      if (input !== document.activeElement) input.value = indices[i >> 1][0];
    });
    const more = (stats.nan || infinities(stats)) - tensor.nonfinite.length;
    show(
      positions,
      [tensor.nonfinite, more],
      () =>
        tensor.nonfinite.length > 0 && [
          h("span.muted", {}, stats.nan ? "NaN at" : "Infinite at"),
          tensor.nonfinite.map(({ index, value }) =>
            h(
              "button.chip",
              { title: value, onclick: () => moveTo(around(index.map((at) => [at, at + 1]))) },
              `[${index.join(", ")}]`,
            ),
          ),
          more > 0 && h("span.muted", {}, `and ${count(more)} more`),
        ],
    );
  }

  function drawCells(width) {
    const values = grid.values.map((row) => row.map(Number));
    const { stats, dtype } = tensor.event;
    const finite = values.flat().filter(Number.isFinite);
    const largest = finite.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
    const [least, most] = [Math.min, Math.max].map((end) => finite.reduce((a, b) => end(a, b), finite[0]));
    // On a scale from zero, the weights of a norm layer would all look and read alike.
    const isNarrow = least < most && most - least < largest * NARROW;
    const signed = !isNarrow && Number(stats.min) < 0;
    const shade = ramp(signed ? "signed" : "magnitude");
    const [low, high] = isNarrow ? [least, most] : [signed ? -largest : 0, largest];
    const color = (value) => shade(signed ? 0.5 + (value / largest || 0) / 2 : (value - low) / (high - low));
    const digits = isNarrow && Math.min(2 + Math.ceil(Math.log10(largest / (most - least))), 17);
    const cellWidth = Math.min(width / values[0].length, 110);
    const lowest = cellWidth >= TEXT_WIDTH && values.length <= 32 ? TEXT_HEIGHT : SMALLEST_CELL;
    const cellHeight = Math.min(
      Math.max(Math.floor(HEIGHT / values.length), lowest),
      values.length > 1 ? 30 : 56,
    );
    const isReal = dtype !== "string" && dtype !== "bool" && !dtype.startsWith("complex");
    const fits = (text) => text.length * DIGIT_WIDTH <= cellWidth;
    function short(row, column) {
      const exact = grid.text[row][column];
      if (!isReal) return exact.slice(0, 16);
      // An integer is shown whole or not at all: a rounded id is another id.
      if (!dtype.includes("float")) return fits(exact) ? exact : "";
      const value = values[row][column];
      if (Number.isInteger(value) && fits(number(value))) return number(value);
      if (!isNarrow) return brief(value);
      const text = String(Number(value.toPrecision(digits)));
      return fits(text) ? text : "";
    }
    cells.draw({
      values,
      color,
      cellWidth,
      cellHeight,
      text: grid.text && cellWidth >= TEXT_WIDTH && cellHeight >= TEXT_HEIGHT && short,
    });
    rowAxis.replaceChildren(
      ...(slice.axes[0] === undefined ? [] : indexLabels(grid.row_edges, cellHeight, "top", 40)),
    );
    columnAxis.replaceChildren(
      ...(slice.axes[1] === undefined ? [] : indexLabels(grid.column_edges, cellWidth, "left", 80)),
    );
    footer.replaceChildren(
      legend(
        signed ? "signed" : "magnitude",
        dtype === "string" ? "Length" : isReal ? "Value" : "Magnitude",
        low,
        high,
      ),
      h(
        "span.muted",
        {},
        !grid.text
          ? "A cell shows the worst of its values. Click or drag to zoom."
          : place().pause
            ? "Click a value to edit it."
            : "Point for exact values, drag to zoom.",
      ),
    );
  }

  function hide() {
    [element.hidden, drawn] = [true, null];
    if (cells.at) cells.leave();
  }

  /** `selection` are the parameters that name exactly the value which was `found`. */
  async function refresh(found, selection, signal) {
    const isEmpty = !found?.histogram || !found.event.stats.count;
    if (isEmpty) return hide();
    const [wanted, width] = [sliceOf(found), element.parentElement.clientWidth - 34 - ROW_AXIS];
    const state = JSON.stringify([selection, wanted, width]);
    if (state === drawn) return;
    const twoAxes = wanted.axes[0] !== undefined && { row_axis: wanted.axes[0], column_axis: wanted.axes[1] };
    const fetched = await get(
      "tensor/grid",
      {
        ...selection,
        ...twoAxes,
        box: wanted.spans.map(spanText).join(),
        rows: 128,
        columns: Math.min(Math.max(Math.floor(width / SMALLEST_CELL), 1), 256),
      },
      signal,
    ).catch(nullIfMissing);
    if (!fetched) return hide(); // evicted or edited meanwhile
    [tensor, moment, slice, grid, drawn] = [found, momentOf(selection), wanted, fetched, state];
    element.hidden = false;
    drawControls();
    drawCells(width);
  }

  return { element, refresh, isPointedAt: () => Boolean(cells.at) };
}
