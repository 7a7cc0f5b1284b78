// A canvas of coloured cells to point at, pick and zoom into, by mouse or keyboard.

import { themeColor } from "./colors.js";
import { h, hideTip, tip } from "./dom.js";

const SMALLEST_MARK = 9; // pixels: a lone NaN among a million cells must still catch the eye
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };
const clamp = (value, size) => Math.min(Math.max(value, 0), size - 1);

export class Cells {
  /**
   * `describe(row, column)` gives a tooltip's lines, and `pick(row, column)` answers a click.
   * `zoom(top, left, bottom, right)` gets a block of cells, ends included; `zoom()` resets.
   */
  constructor(label, { describe, pick, zoom }) {
    Object.assign(this, { describe, pick, zoom, at: null, anchor: null, values: [] });
    this.canvas = h("canvas");
    this.cursor = h("div.cursor", { hidden: true });
    this.element = h(
      "div.cells",
      {
        tabindex: 0,
        role: "application",
        "aria-label": label,
        onpointermove: (event) => this.point(this.under(event)),
        onpointerleave: () => this.leave(),
        onblur: () => this.anchor || this.leave(),
        onpointerdown: (event) => event.button === 0 && this.press(event),
        onpointerup: (event) => this.anchor && this.release(event),
        onkeydown: (event) => this.key(event),
      },
      this.canvas,
      this.cursor,
    );
  }

  /** `values` are rows of numbers, null where there is none. `color(value, row)` gives RGB. */
  draw({ values, color, text, cellWidth, cellHeight }) {
    Object.assign(this, { values, cellWidth, cellHeight });
    const [width, height] = [values[0].length * cellWidth, values.length * cellHeight];
    Object.assign(this.canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(this.canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = this.canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { textAlign: "center", textBaseline: "middle", font: `11px ${themeColor("mono")}` });
    const [gapX, gapY] = [cellWidth >= 14 ? 1 : 0, cellHeight >= 10 ? 1 : 0];
    const marks = { inf: [], nan: [] }; // NaN is drawn last, on top
    values.forEach((cells, row) =>
      cells.forEach((value, column) => {
        if (value === null) return;
        const [left, right] = [column, column + 1].map((edge) => Math.round(edge * cellWidth));
        const box = [left, row * cellHeight, right - left - gapX, cellHeight - gapY];
        if (!Number.isFinite(value))
          return void marks[Number.isNaN(value) ? "nan" : "inf"].push([box, value]);
        const [red, green, blue] = color(value, row);
        pen.fillStyle = `rgb(${red} ${green} ${blue})`;
        pen.fillRect(...box);
        if (!text) return;
        pen.fillStyle = 0.3 * red + 0.6 * green + 0.1 * blue > 135 ? "#10151f" : "#fff";
        pen.fillText(text(row, column), left + box[2] / 2, box[1] + box[3] / 2 + 1, box[2] - 4);
      }),
    );
    for (const [kind, found] of Object.entries(marks)) {
      const boxes = found.map(([box, value]) => [markBox(box, width, height), value]);
      pen.fillStyle = themeColor(kind);
      for (const [[x, y, wide, high]] of boxes) pen.fillRect(x - wide / 2, y - high / 2, wide, high);
      pen.fillStyle = pen.strokeStyle = themeColor(`on-${kind}`);
      // Signs on cells that are smaller than they are would run into each other.
      const signed = new Set();
      for (const [box, value] of boxes) {
        const patch = [0, 1].map((axis) => box[axis + 2] > SMALLEST_MARK ? box[axis] : box[axis] >> 5).join();
        if (!signed.has(patch)) sign(pen, box, value);
        signed.add(patch);
      }
    }
    if (this.at) this.point(this.at);
  }

  within([row, column]) {
    return [clamp(row, this.values.length), clamp(column, this.values[0].length)];
  }

  under(event) {
    const { left, top } = this.canvas.getBoundingClientRect();
    const [y, x] = [(event.clientY - top) / this.cellHeight, (event.clientX - left) / this.cellWidth];
    const own = this.within([Math.floor(y), Math.floor(x)]);
    // A mark is larger than a tiny cell, and the pointer should find what it sees.
    const reach = Math.floor(SMALLEST_MARK / 2 / this.cellWidth + 0.4);
    const rise = Math.floor(SMALLEST_MARK / 2 / this.cellHeight + 0.4);
    const near = [own];
    for (let down = -rise; down <= rise; down++) {
      for (let across = -reach; across <= reach; across++)
        near.push(this.within([own[0] + down, own[1] + across]));
    }
    const holding = (test) => near.find(([row, column]) => test(this.values[row][column]));
    return holding(Number.isNaN) ?? holding((value) => Math.abs(value) === Infinity) ?? own;
  }

  block() {
    const [from, to] = [this.anchor ?? this.at, this.at];
    return [Math.min, Math.max].flatMap((end) => [end(from[0], to[0]), end(from[1], to[1])]);
  }

  point(cell) {
    this.at = this.within(cell);
    const [top, left, bottom, right] = this.block();
    this.cursor.hidden = false;
    Object.assign(this.cursor.style, {
      top: `${top * this.cellHeight}px`,
      left: `${left * this.cellWidth}px`,
      height: `${(bottom - top + 1) * this.cellHeight}px`,
      width: `${(right - left + 1) * this.cellWidth}px`,
    });
    const corner = this.cursor.getBoundingClientRect();
    tip(corner.right - 8, corner.bottom - 8, this.describe(...this.at));
  }

  leave() {
    this.at = this.anchor = null;
    this.cursor.hidden = true;
    hideTip();
  }

  press(event) {
    this.element.setPointerCapture(event.pointerId);
    this.anchor = this.under(event);
    this.pressed = event;
    this.point(this.anchor);
  }

  release(event) {
    const dragged = Math.hypot(event.x - this.pressed.x, event.y - this.pressed.y) > 5;
    const [cell, block] = [this.anchor, this.block()];
    this.leave();
    if (dragged) this.zoom(...block);
    else this.pick(...cell);
  }

  key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const [row, column] = this.at ?? [0, 0];
    const move = MOVES[event.key];
    const stride = this.at ? (event.shiftKey ? 10 : 1) : 0;
    if (move) this.point([row + move[0] * stride, column + move[1] * stride]);
    else if (event.key === "Enter") this.pick(row, column);
    else if (event.key === "Escape") this.leave();
    else if (event.key === "-") this.zoom();
    else if (event.key === "+") {
      const [rise, reach] = [this.values.length >> 2, this.values[0].length >> 2];
      this.zoom(...this.within([row - rise, column - reach]), ...this.within([row + rise, column + reach]));
    } else return;
    event.preventDefault();
  }
}

/** The centre and the size of a cell's mark. */
function markBox([left, top, width, height], canvasWidth, canvasHeight) {
  const [wide, high] = [Math.max(width, SMALLEST_MARK), Math.max(height, SMALLEST_MARK)];
  const x = Math.min(Math.max(left + width / 2, wide / 2), canvasWidth - wide / 2);
  const y = Math.min(Math.max(top + height / 2, high / 2), canvasHeight - high / 2);
  return [x, y, wide, high];
}

function sign(pen, [x, y, wide, high], value) {
  if (!Number.isNaN(value)) return pen.fillText(wide < 24 ? "∞" : value < 0 ? "−∞" : "+∞", x, y + 1);
  if (wide >= 36 && high >= 16) return pen.fillText("NaN", x, y + 1);
  pen.lineWidth = 1.4;
  pen.stroke(new Path2D(`M${x - 2.5} ${y - 2.5}l5 5m0 -5l-5 5`));
}
