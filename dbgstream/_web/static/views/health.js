// The health map: layers or tensors, in order of execution, against steps.

import { get } from "../api.js";
import { Cells } from "../cells.js";
import { legend, ramp } from "../colors.js";
import { seriesTitle } from "../curves.js";
import { attempt, byId, card, empty, h, select, show } from "../dom.js";
import { count, counted, number, steps, ticks } from "../format.js";
import { gateState, ruleButton, searchPattern } from "../gates.js";
import { adjust, announce, currentRun, go, job, link, place, tensorLink } from "../state.js";
import { worstStep } from "../worst.js";
import { whyLink } from "./finding.js";

const LETTER = 6.7; // pixels, in a label
const AROUND = 124; // pixels of the card, above and below the map
const ABOVE = 400; // pixels of a finding and the curves, until they are drawn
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

const screenHeight = () => innerHeight - byId("view").getBoundingClientRect().top - scrollY;
const measureTitle = (measure) => (measure === "tensors" ? "Watched tensors" : seriesTitle(measure));
const scaleOf = () => (place().scale === "row" ? "row" : "shared");

function nothingToMap() {
  if (place().search || place().first_step) {
    return empty(
      "Nothing was recorded here",
      h("a.button", { href: link("overview", { measure: place().measure }) }, "Show everything"),
    );
  }
  if (!currentRun().jobs.length)
    return empty("This run recorded no statistics", h("p", {}, "Its gates were closed while it ran."));
  return empty(
    "No statistics yet",
    h("p", {}, "A job sends nothing until a gate is open. Open them all, or choose some in the tree."),
    ruleButton("Watch statistics of every tensor", { pattern: "*", mode: "stats" }, "primary"),
  );
}

/** `load(signal)` fetches the map, and returns a function that draws it. */
export function healthCard() {
  let map, drawn;
  const isOfLayers = () => map.measure !== "tensors";
  const nameAt = (row, column) => map.rows[row].names[map.rows[row].worst[column]];
  const zoomTo = (params) => go(link("overview", { ...place(), ...params }));
  const rowLink = (name) => (isOfLayers() ? link("module", { module: name }) : tensorLink({ name }));

  const cells = new Cells("Health map", {
    describe(row, column) {
      const { values, nan, inf, count: sharing } = map.rows[row];
      const when = steps(map.first_steps[column], map.last_steps[column] + 1);
      if (values[column] === null) return [when, isOfLayers() ? "not sampled" : "no numbers recorded"];
      const bad = isOfLayers()
        ? [
            nan[column] + inf[column] > 0 &&
              `${nan[column] ? "NaN" : "an infinity"} at step ${count(map.rows[row].first_bad[column])}`,
          ]
        : [
            nan[column] > 0 && `${count(nan[column])} NaN`,
            inf[column] > 0 && `${count(inf[column])} infinite`,
          ];
      const measure = isOfLayers() ? seriesTitle(map.measure).toLowerCase() : "largest magnitude";
      return [
        h("strong", {}, nameAt(row, column)),
        sharing > 1 && `the worst of ${count(sharing)} ${isOfLayers() ? "layers" : "tensors"}`,
        when,
        bad,
        !nan[column] && !inf[column] && `${measure} ${number(values[column])}`,
      ];
    },
    pick: attempt(async (row, column) => {
      const [name, first_bad] = [nameAt(row, column), map.rows[row].first_bad[column]];
      if (isOfLayers())
        return go(first_bad === null ? rowLink(name) : whyLink({ step: first_bad, rank: job().rank }));
      const stretch = { first_step: map.first_steps[column], last_step: map.last_steps[column], first_bad };
      go(tensorLink({ name }, { step: await worstStep({ name }, stretch) }));
    }),
    zoom: (top, left, bottom, right) =>
      zoomTo(
        top === undefined
          ? WHOLE
          : {
              first_name: map.rows[top].first_name,
              last_name: map.rows[bottom].last_name,
              first_step: map.first_steps[left],
              last_step: map.last_steps[right],
            },
      ),
  });

  const [measures, blank, labels, axis, footer] = [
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
  const scale = select("Colour scale", scales, scaleOf(), (chosen) => adjust({ scale: chosen }));
  const element = card("Health map", [reset, search, measures, scale], blank, plot, footer);

  const heightAbove = () =>
    element.getBoundingClientRect().top - byId("view").getBoundingClientRect().top + byId("view").scrollTop;

  function label({ name, first_name, last_name, count: sharing }, height) {
    const href = sharing > 1 ? link("overview", { ...place(), first_name, last_name }) : rowLink(name);
    const title = sharing > 1 ? `${first_name} to ${last_name}: click to unfold` : name;
    return h(
      "a",
      { href, title, tabindex: -1, style: { lineHeight: `${height}px`, height: `${height}px` } },
      h("span", {}, h("bdi", {}, name)),
      sharing > 1 && h("small", {}, `+${count(sharing - 1)}`),
    );
  }

  /** Each as a step, and its place in columns. Samples are not evenly spaced. */
  function stepTicks(columns, cellWidth) {
    if (!isOfLayers())
      return ticks(map.first_step, map.last_steps.at(-1), Math.ceil((columns * cellWidth) / 90), 1).map(
        (step) => [step, (step - map.first_step + 0.5) / map.width],
      );
    const every = Math.ceil((count(map.last_steps.at(-1)).length * LETTER + 16) / cellWidth);
    return map.first_steps
      .map((step, column) => [step, column + 0.5])
      .filter((_, column) => column % every === 0);
  }

  function draw(width, height) {
    const values = map.rows.map((row) => row.values.map((value) => (value === null ? null : Number(value))));
    const shared = extent(values.flat());
    const extents = values.map((row) => (scaleOf() === "row" ? extent(row) : shared));
    const shade = ramp("magnitude");
    const color = (value, row) => {
      const [low, high] = extents[row];
      return shade(low === high ? 0.5 * Math.sign(value) : (Math.log10(value) - low) / (high - low));
    };
    const columns = values[0].length;
    const longest = Math.max(...map.rows.map((row) => row.name.length + (row.count > 1 ? 5 : 0)), 4);
    const margin = Math.round(Math.min(longest * LETTER + 12, width / 3));
    plot.style.gridTemplateColumns = `${margin}px 1fr`;
    const cellWidth = Math.min((width - margin) / columns, isOfLayers() ? 96 : 48);
    const cellHeight = Math.min(Math.max(Math.floor(height / values.length), 12), 28);
    cells.draw({ values, color, cellWidth, cellHeight });
    labels.replaceChildren(...map.rows.map((row) => label(row, cellHeight)));
    axis.replaceChildren(
      ...stepTicks(columns, cellWidth).map(([step, at]) =>
        h("span", { style: { left: `${at * cellWidth}px` } }, count(step)),
      ),
    );
    const [low, high] = scaleOf() === "row" ? ["low", "high"] : shared.map((level) => 10 ** level);
    footer.replaceChildren(
      legend("magnitude", isOfLayers() ? seriesTitle(map.measure) : "Largest magnitude", low, high),
      h(
        "span.muted",
        {},
        isOfLayers()
          ? "Only sampled steps and faults have a column. "
          : map.width > 1 && `${counted(map.width, "step")} a column. `,
        "Click to open, drag to zoom.",
      ),
    );
  }

  async function load(signal) {
    const [here, address] = [place(), location.hash];
    // Back and Forward change the address under the controls.
    if (search.value !== (here.search ?? "")) search.value = here.search ?? "";
    scale.value = scaleOf();
    // Cells must not slide away under the pointer.
    const isHeld = () => cells.at && drawn === location.hash && currentRun().jobs.length;
    if (isHeld()) return () => {};
    const width = element.clientWidth - 32;
    // The layers share the first screen with what is above them.
    const layerRows = (above) => Math.min(Math.max(Math.floor((screenHeight() - AROUND - above) / 13), 12), 200);
    const askedRows = layerRows(map ? heightAbove() : ABOVE);
    const fresh = await get(
      "map",
      {
        ...job(),
        ...Object.fromEntries(Object.keys(WHOLE).map((field) => [field, here[field]])),
        measure: here.measure ?? "auto",
        search: searchPattern(here.search),
        rows: Math.min(Math.max(Math.floor((screenHeight() - AROUND) / 15), 48), 200),
        layer_rows: askedRows,
        columns: Math.min(Math.max(Math.floor(width / 6), 10), 500),
      },
      signal,
    );
    return () => {
      if (isHeld()) return;
      [map, drawn] = [fresh, address];
      reset.hidden = !Object.keys(WHOLE).some((field) => field in here);
      plot.hidden = footer.hidden = !map.rows.length;
      const options = [...new Set([...map.measures, map.measure])].map((measure) => [
        measure,
        measureTitle(measure),
      ]);
      const choose = (measure) => adjust({ measure, first_name: null, last_name: null });
      show(
        measures,
        [options, map.measure],
        () => options.length > 1 && select("Measure", options, map.measure, choose),
      );
      show(blank, [plot.hidden, drawn, gateState()], () => plot.hidden && nothingToMap());
      if (map.rows.length) draw(width, screenHeight() - heightAbove() - AROUND);
      if (isOfLayers() && map.rows.length > layerRows(heightAbove())) announce("stale");
    };
  }

  return { element, load };
}
