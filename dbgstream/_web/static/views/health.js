// The health map: tensors in execution order against steps, under the first fault if any.

import { get, nullIfMissing } from "../api.js";
import { Cells } from "../cells.js";
import { legend, ramp } from "../colors.js";
import { attempt, card, empty, h, select, show } from "../dom.js";
import { count, counted, number, steps, ticks } from "../format.js";
import { gateState, ruleButton, searchPattern } from "../gates.js";
import { adjust, currentRun, go, job, link, place, tensorLink } from "../state.js";
import { worstStep } from "../worst.js";
import { findingCard } from "./why.js";

const LETTER = 6.7; // pixels, in a label
const AROUND = 236; // pixels above and below the map, with room for a finding
const DECADES = 4; // of magnitude under the median, below which all is one colour
const WHOLE = { first_step: null, last_step: null, first_name: null, last_name: null };

/** The logarithms of the smallest and largest magnitude that the colours tell apart. */
function extent(values) {
  const levels = values.filter((value) => value > 0 && value < Infinity).map(Math.log10);
  if (!levels.length) return [0, 0];
  levels.sort((a, b) => a - b);
  // Not counted from the top: one step of a diverging job would leave the rest a single colour.
  return [Math.max(levels[0], levels[levels.length >> 1] - DECADES), levels.at(-1)];
}

function nothingToMap() {
  if (place().search || place().first_step) {
    return empty("Nothing was recorded here", h("a.button", { href: link("health") }, "Show everything"));
  }
  if (!currentRun().jobs.length)
    return empty("This run recorded no statistics", h("p", {}, "Its gates were closed while it ran."));
  return empty(
    "No statistics yet",
    h("p", {}, "A job sends nothing until a gate is open. Open them all, or choose some in the tree."),
    ruleButton("Watch statistics of every tensor", { pattern: "*", mode: "stats" }, "primary"),
  );
}

export function healthView() {
  let map, drawn;
  const startOf = (column) => map.first_step + column * map.width;
  const nameAt = (row, column) => map.rows[row].names[map.rows[row].worst[column]];
  const zoomTo = (params) => go(link("health", { ...place(), ...params }));

  const cells = new Cells("Health map", {
    describe(row, column) {
      const { values, nan, inf, count: sharing } = map.rows[row];
      const when = steps(startOf(column), startOf(column + 1));
      if (values[column] === null) return [when, "no numbers recorded"];
      return [
        h("strong", {}, nameAt(row, column)),
        sharing > 1 && `the worst of ${count(sharing)} tensors`,
        when,
        nan[column] > 0 && `${count(nan[column])} NaN`,
        inf[column] > 0 && `${count(inf[column])} infinite`,
        !nan[column] && !inf[column] && `largest magnitude ${number(values[column])}`,
      ];
    },
    pick: attempt(async (row, column) => {
      const key = { name: nameAt(row, column) };
      const stretch = { first_step: startOf(column), last_step: startOf(column + 1) - 1 };
      go(
        tensorLink(key, {
          step: await worstStep(key, { ...stretch, first_bad: map.rows[row].first_bad[column] }),
        }),
      );
    }),
    zoom: (top, left, bottom, right) =>
      zoomTo(
        top === undefined
          ? WHOLE
          : {
              first_name: map.rows[top].first_name,
              last_name: map.rows[bottom].last_name,
              first_step: startOf(left),
              last_step: startOf(right + 1) - 1,
            },
      ),
  });

  const [finding, blank, labels, axis, footer] = [
    h("div"),
    h("div"),
    h("div.labels"),
    h("div.axis"),
    h("div.card-foot"),
  ];
  const plot = h("div.map", { hidden: true }, labels, cells.element, h("span.muted", {}, "step"), axis);
  const reset = h("button", { onclick: () => zoomTo(WHOLE), hidden: true }, "Reset zoom");
  const search = h("input", {
    type: "search",
    placeholder: "Filter rows",
    "aria-label": "Filter rows",
    value: place().search,
    oninput: () => adjust({ search: search.value || null, first_name: null, last_name: null }),
  });
  const scales = [
    ["shared", "One scale for all"],
    ["row", "A scale for each row"],
  ];
  const element = h(
    "div.stack",
    {},
    finding,
    card(
      "Health map",
      [reset, search, select("Colour scale", scales, place().scale, (scale) => adjust({ scale }))],
      blank,
      plot,
      footer,
    ),
  );

  function label({ first_name, last_name, count: sharing }, height) {
    const href =
      sharing > 1 ? link("health", { ...place(), first_name, last_name }) : tensorLink({ name: first_name });
    const title = sharing > 1 ? `${first_name} to ${last_name}: click to unfold` : first_name;
    return h(
      "a",
      { href, title, tabindex: -1, style: { lineHeight: `${height}px`, height: `${height}px` } },
      h("span", {}, h("bdi", {}, first_name)),
      sharing > 1 && h("small", {}, `+${count(sharing - 1)}`),
    );
  }

  function draw(width, height) {
    const values = map.rows.map((row) => row.values.map((value) => (value === null ? null : Number(value))));
    const shared = extent(values.flat());
    const extents = values.map((row) => (place().scale === "row" ? extent(row) : shared));
    const shade = ramp("magnitude");
    const color = (value, row) => {
      const [low, high] = extents[row];
      return shade(low === high ? 0.5 * Math.sign(value) : (Math.log10(value) - low) / (high - low));
    };
    const columns = values[0].length;
    const longest = Math.max(...map.rows.map((row) => row.first_name.length + (row.count > 1 ? 5 : 0)), 4);
    const margin = Math.round(Math.min(longest * LETTER + 12, width / 3));
    plot.style.gridTemplateColumns = `${margin}px 1fr`;
    const cellWidth = Math.min((width - margin) / columns, 48);
    const cellHeight = Math.min(Math.max(Math.floor(height / values.length), 12), 28);
    cells.draw({ values, color, cellWidth, cellHeight });
    labels.replaceChildren(...map.rows.map((row) => label(row, cellHeight)));
    axis.replaceChildren(
      ...ticks(map.first_step, startOf(columns) - 1, Math.ceil((columns * cellWidth) / 90), 1).map((step) =>
        h(
          "span",
          { style: { left: `${((step - map.first_step + 0.5) / map.width) * cellWidth}px` } },
          count(step),
        ),
      ),
    );
    const [low, high] = place().scale === "row" ? ["low", "high"] : shared.map((level) => 10 ** level);
    footer.replaceChildren(
      legend("magnitude", "Largest magnitude", low, high),
      h(
        "span.muted",
        {},
        map.width > 1 ? `${counted(map.width, "step")} a column. ` : "",
        "Click to open, drag to zoom.",
        currentRun().jobs.length > 0 && " It holds still while you point.",
      ),
    );
  }

  async function refreshMap(signal) {
    const here = place();
    // Cells must not slide away under the pointer.
    const isHeld = () => cells.at && drawn === location.hash && currentRun().jobs.length;
    if (isHeld()) return;
    const width = element.clientWidth - 34;
    const height = element.parentElement.clientHeight - AROUND;
    const fresh = await get(
      "map",
      {
        ...job(),
        ...Object.fromEntries(Object.keys(WHOLE).map((field) => [field, here[field]])),
        search: searchPattern(here.search),
        rows: Math.min(Math.max(Math.floor(height / 13), 48), 200),
        columns: Math.min(Math.max(Math.floor(width / 6), 10), 500),
      },
      signal,
    );
    if (isHeld()) return;
    [map, drawn] = [fresh, location.hash];
    reset.hidden = !Object.keys(WHOLE).some((field) => field in here);
    plot.hidden = footer.hidden = !map.rows.length;
    show(blank, [plot.hidden, drawn, gateState()], () => plot.hidden && nothingToMap());
    if (map.rows.length) draw(width, height);
  }

  async function refreshFinding(signal) {
    const found = await get("why", { run: job().run }, signal).catch(nullIfMissing);
    if (cells.at && !finding.hasChildNodes() && currentRun().jobs.length) return; // it would push the map down
    show(
      finding,
      [found, gateState()],
      () => found && findingCard(found, h("a.button", { href: link("why") }, "See why")),
    );
  }

  async function refresh(signal) {
    await Promise.all([refreshFinding(signal), refreshMap(signal)]);
  }

  return { element, refresh };
}
