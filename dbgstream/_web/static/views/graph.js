// A tensor's inputs and consumers, to walk back from a bad one to where it began.

import { get } from "../api.js";
import { attempt, card, h, prose, show, svg, toast } from "../dom.js";
import { badges, count, counted, health, number, signature, spread, suffix } from "../format.js";
import { gateState, ruleButton } from "../gates.js";
import { adjust, heldFault, job, link, pin, place, tensorLink } from "../state.js";
import { findingAt, whyLink } from "./finding.js";
import { chooseTensor } from "./tensor.js";
import { pathLinks } from "./why.js";

const [NODE_HEIGHT, ROW_GAP, COLUMN_GAP, HEADING] = [92, 14, 44, 30];
const NARROWEST = 200; // of a box, which has room for the longest `range`
const LEVELS = [
  [-2, "Their inputs"],
  [-1, "Inputs"],
  [0, "This tensor"],
  [1, "Consumers"],
];

const stateOf = (node) => health(node.event?.stats);
const LONGEST_RANGE = 26; // letters

function range({ stats, dtype }) {
  const exact = spread(stats, dtype);
  return exact.length <= LONGEST_RANGE ? exact : [stats.min, stats.max].map(number).join(" to ");
}

const nodeLink = ({ name, event, occurrence }, step, view) =>
  tensorLink({ name, slot: event?.slot, step, occurrence, seq: event?.seq }, {}, view);

const FAR = 2 ** 53;
const goToStep = (step) => adjust({ step, occurrence: null, seq: null, saved: null });

/** A gate that opens now fills later steps, never this one. */
function fillIn() {
  const newest =
    place().step !== undefined && h("button", { onclick: () => goToStep(null) }, "Go to the newest step");
  const watch = ruleButton("Watch statistics from now on", { pattern: "*", mode: "stats" });
  if (!watch?.matches("button")) return h("span.row", {}, watch, newest);
  watch.addEventListener("click", () => goToStep(null));
  return watch;
}

/** Where a tensor lies on the path of the trap's finding, or -1. */
const placeOnPath = (finding, name) =>
  finding?.path.findIndex((module, at) => name === finding.path_names[at] || name === module) ?? -1;

/** The trap's replay has seen what no gate was open for. */
function tracedVerdict(finding, at) {
  const before = finding.path_names.slice(0, at).findLast(Boolean);
  const explain = h("a.button", { href: whyLink(finding) }, "See why");
  if (!at) return [h("span", {}, h("strong", {}, "The fault starts here: "), prose(finding.summary)), explain];
  return [
    `The trap followed the bad value through here, from ${finding.path[at - 1]}.`,
    before
      ? h(
          "a.button.primary",
          { href: tensorLink({ name: before, step: finding.step }, {}, "graph") },
          `Walk back to ${before}`,
        )
      : explain,
  ];
}

function verdict({ nodes, step }, finding, repeated) {
  const at = placeOnPath(finding, nodes[0].name);
  if (at >= 0) return tracedVerdict(finding, at);
  const centre = nodes[0];
  const state = stateOf(centre);
  const inputs = nodes.filter(({ name }) => centre.inputs.includes(name) && name !== centre.name);
  const word = state === "nan" ? "NaN" : "infinity";
  const infinite = inputs.find((node) => stateOf(node) === "inf");
  const source = inputs.find((node) => stateOf(node) === "nan") ?? (state === "inf" && infinite);
  const walk = (node) =>
    h("a.button.primary", { href: nodeLink(node, step, "graph") }, `Walk back to ${node.name}`);
  if (state === "unknown" && repeated)
    return [
      `Step ${count(step)} repeated the fault of step ${count(repeated.step)}, and the trap kept only that one.`,
      h("button.primary", { onclick: () => goToStep(repeated.step) }, `Go to step ${count(repeated.step)}`),
    ];
  if (nodes.length === 1)
    return [
      "The job has declared no inputs or consumers for this tensor. The health map has them all in order.",
      h("a.button", { href: link("overview", { measure: "tensors" }) }, "Open the health map"),
    ];
  if (state === "unknown")
    return [
      step === null
        ? "Nothing is recorded of this tensor."
        : `Nothing was recorded of this tensor at step ${count(step)}.`,
      fillIn(),
    ];
  if (state === "finite") return ["This tensor is finite here. Click a neighbour to go there."];
  if (source) return [`The ${word} comes from an input.`, walk(source)];
  if (infinite) return ["The NaN starts here, and an input holds an infinity.", walk(infinite)];
  if (inputs.some((node) => stateOf(node) === "unknown"))
    return [`No recorded input holds a ${word}, but some were not recorded.`, fillIn()];
  return [
    h(
      "strong",
      {},
      `The ${word} starts here: ${inputs.length ? "every input is finite" : "it has no inputs"}.`,
    ),
  ];
}

function diagram({ nodes, step }, width, finding) {
  const nodeWidth = Math.max((width - COLUMN_GAP * (LEVELS.length - 1)) / LEVELS.length, NARROWEST);
  const columns = LEVELS.map(([level]) => nodes.filter((node) => node.level === level));
  const pitch = NODE_HEIGHT + ROW_GAP;
  const tallest = Math.max(...columns.map(({ length }) => length));
  const leftOf = (column) => column * (nodeWidth + COLUMN_GAP);
  const corners = new Map(
    columns.flatMap((column, c) =>
      column.map((node, row) => [
        node.name,
        {
          node,
          x: leftOf(c),
          y: HEADING + (row + Math.max(Math.min(tallest, 5) - column.length, 0) / 2) * pitch,
        },
      ]),
    ),
  );
  const edges = nodes
    .flatMap((node) => node.inputs.map((input) => [corners.get(input), corners.get(node.name)]))
    // An edge that skips a column would seem to start at a box that it passes under.
    .filter(([from, to]) => from && from !== to && [0, 1].includes(to.node.level - from.node.level));
  const height = HEADING + tallest * pitch;

  const isPassed = (node) => !node.event && placeOnPath(finding, node.name) >= 0;

  function edge([from, to]) {
    const [x1, y1, y2] = [from.x + nodeWidth, from.y + NODE_HEIGHT / 2, to.y + NODE_HEIGHT / 2];
    const x2 = to.x - (to.node.level ? 1 : 5); // short of the centre's ring
    const d =
      from.x === to.x
        ? `M${x1} ${y1 + 14}C${x1 + 18} ${y1 + 14} ${x1 + 18} ${y2 + 14} ${x1 + 1} ${y2 + 14}m6 -5l-6 5l7 3`
        : `M${x1} ${y1}C${x1 + 24} ${y1} ${x2 - 24} ${y2} ${x2} ${y2}m-6 -4l6 4l-6 4`;
    return svg("path", {
      class: `edge ${isPassed(from.node) && placeOnPath(finding, to.node.name) >= 0 ? "passed" : stateOf(from.node)}`,
      d,
    });
  }

  const box = ({ node, x, y }) =>
    h(
      `a.node.${stateOf(node)}${isPassed(node) ? ".passed" : ""}${node.level ? "" : ".centre"}`,
      {
        href: nodeLink(node, step, node.level ? "graph" : "tensor"),
        title: node.level ? node.name : `Open the values of ${node.name}`,
        style: { left: `${x}px`, top: `${y}px`, width: `${nodeWidth}px`, height: `${NODE_HEIGHT}px` },
      },
      h("strong.mono", {}, h("bdi", {}, node.name + suffix({ slot: node.event?.slot }))),
      h("span.muted", {}, [node.kind, node.event && signature(node.event)].filter(Boolean).join(" · ")),
      node.event
        ? [h("span.row", {}, badges(node.event.stats)), h("span.mono.range", {}, range(node.event))]
        : h("span.muted", {}, isPassed(node) ? "on the fault's path" : "not recorded"),
    );

  return h(
    "div.diagram",
    { style: { height: `${height + ROW_GAP}px` } },
    svg("svg", { width: leftOf(LEVELS.length) - COLUMN_GAP, height }, edges.map(edge)),
    LEVELS.map(
      ([, label], c) => columns[c].length > 0 && h("h3", { style: { left: `${leftOf(c)}px` } }, label),
    ),
    [...corners.values()].map(box),
  );
}

export function graphView() {
  const { name, slot } = place();
  if (name === undefined) return chooseTensor();
  let shownStep = null;
  const [heading, content] = [h("div.row"), h("div.stack")];
  const stepBox = h("input.mono", {
    type: "number",
    "aria-label": "Step",
    onchange: () => goToStep(stepBox.value || null),
  });
  const newest = h(
    "button",
    { onclick: () => goToStep(place().step === undefined ? shownStep : null) },
    "Follow newest",
  );

  const move = attempt(async (direction) => {
    const from = shownStep ?? 0;
    const [first_step, last_step] = direction < 0 ? [-FAR, from - 1] : [from + 1, FAR];
    const [next] = await get("events", {
      ...job(),
      name,
      slot,
      first_step,
      last_step,
      reverse: Number(direction < 0),
      limit: 1,
    });
    if (next) goToStep(next.step);
    else toast(`No ${direction < 0 ? "earlier" : "later"} step of this tensor is recorded.`);
  });

  const stepper = h(
    "div.row.stepper",
    {},
    h("span.muted", {}, "Step"),
    h("button", { "aria-label": "Previous step", onclick: () => move(-1) }, "‹"),
    stepBox,
    h("button", { "aria-label": "Next step", onclick: () => move(1) }, "›"),
    newest,
  );
  const element = h("div.stack", {}, heading, stepper, content);

  async function refresh(signal) {
    const { step = heldFault()?.step, occurrence } = place();
    const graph = await get("graph", { ...job(), name, slot, step, occurrence }, signal);
    const found = graph.step !== null && (await findingAt(graph.step, signal));
    const trapped = found?.op === "DebugEvidence" && found.rank === job().rank ? found : null;
    const finding = trapped?.step === graph.step ? trapped : null;
    const repeated = trapped?.repeats.includes(graph.step) && trapped;
    shownStep = graph.step;
    pin({ step: graph.step });
    if (document.activeElement !== stepBox) stepBox.value = graph.step ?? "";
    newest.setAttribute("aria-pressed", place().step === undefined);
    const [width, centre] = [element.clientWidth - 34, graph.nodes[0]];
    const at = placeOnPath(finding, name);
    show(heading, [centre, graph.step], () => [
      h("h1.mono", {}, name),
      centre.event?.iteration > 0 && h("span.muted", {}, `iteration ${count(centre.event.iteration)}`),
      h("a.button.end", { href: nodeLink(centre, graph.step, "tensor") }, "Open its values"),
    ]);
    show(content, [graph, width, gateState(), step, finding?.path, Boolean(repeated)], () => [
      h(`div.notice.row.${at >= 0 ? "nan" : stateOf(centre)}`, {}, verdict(graph, finding, repeated)),
      card(
        "Graph",
        graph.left_out > 0 &&
          h(
            "span.muted",
            {},
            `${counted(graph.left_out, "more neighbour")} left out; bad ones are kept first`,
          ),
        diagram(graph, width, finding),
      ),
      finding?.path.length > 1 && card("The path of this step's fault", null, pathLinks(finding, at)),
    ]);
  }

  return { element, refresh, key: (key) => (key === "[" || key === "]") && move(key === "[" ? -1 : 1) };
}
