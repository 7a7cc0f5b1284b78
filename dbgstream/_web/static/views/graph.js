// A tensor's inputs and consumers, to walk back from a bad one to where it began.

import { get } from "../api.js";
import { card, h, show, svg } from "../dom.js";
import { badges, count, counted, health, number, signature, spread, suffix } from "../format.js";
import { gateState, ruleButton } from "../gates.js";
import { job, link, pin, place, tensorLink } from "../state.js";
import { chooseTensor } from "./tensor.js";

const [NODE_HEIGHT, ROW_GAP, COLUMN_GAP, HEADING] = [92, 14, 44, 30];
const NARROWEST = 200; // of a box, which has room for the longest `range`
const LEVELS = [
  [-2, "Their inputs"],
  [-1, "Inputs"],
  [0, "This tensor"],
  [1, "Consumers"],
];

const stateOf = (node) => health(node.event?.stats);
const range = (stats) => spread(stats) && [...new Set([stats.min, stats.max].map(number))].join(" to ");
const nodeLink = ({ name, event, occurrence }, step, view) =>
  tensorLink({ name, slot: event?.slot, step, occurrence, seq: event?.seq }, {}, view);

function verdict({ nodes, step }) {
  const centre = nodes[0];
  const state = stateOf(centre);
  const inputs = nodes.filter(({ name }) => centre.inputs.includes(name) && name !== centre.name);
  const word = state === "nan" ? "NaN" : "infinity";
  const infinite = inputs.find((node) => stateOf(node) === "inf");
  const source = inputs.find((node) => stateOf(node) === "nan") ?? (state === "inf" && infinite);
  const walk = (node) =>
    h(
      "a.button.primary",
      { href: nodeLink(node, step, "graph") },
      `Walk back to ${node.name}`,
    );
  const watchAll = ruleButton("Watch statistics of every tensor", { pattern: "*", mode: "stats" });
  if (nodes.length === 1)
    return [
      "The job has declared no inputs or consumers for this tensor. The health map has them all in order.",
      h("a.button", { href: link("health") }, "Open the health map"),
    ];
  if (state === "unknown") return ["Nothing is recorded of this tensor here.", watchAll];
  if (state === "finite") return ["This tensor is finite here. Click a neighbour to go there."];
  if (source) return [`The ${word} comes from an input.`, walk(source)];
  if (infinite) return ["The NaN starts here, and an input holds an infinity.", walk(infinite)];
  if (inputs.some((node) => stateOf(node) === "unknown"))
    return [`No recorded input holds a ${word}, but some were not recorded.`, watchAll];
  return [
    h(
      "strong",
      {},
      `The ${word} starts here: ${inputs.length ? "every input is finite" : "it has no inputs"}.`,
    ),
  ];
}

function diagram({ nodes, step }, width) {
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

  function edge([from, to]) {
    const [x1, y1, y2] = [from.x + nodeWidth, from.y + NODE_HEIGHT / 2, to.y + NODE_HEIGHT / 2];
    const x2 = to.x - (to.node.level ? 1 : 5); // short of the centre's ring
    const d =
      from.x === to.x
        ? `M${x1} ${y1 + 14}C${x1 + 18} ${y1 + 14} ${x1 + 18} ${y2 + 14} ${x1 + 1} ${y2 + 14}m6 -5l-6 5l7 3`
        : `M${x1} ${y1}C${x1 + 24} ${y1} ${x2 - 24} ${y2} ${x2} ${y2}m-6 -4l6 4l-6 4`;
    return svg("path", { class: `edge ${stateOf(from.node)}`, d });
  }

  const box = ({ node, x, y }) =>
    h(
      `a.node.${stateOf(node)}${node.level ? "" : ".centre"}`,
      {
        href: nodeLink(node, step, node.level ? "graph" : "tensor"),
        title: node.level ? node.name : `Open the values of ${node.name}`,
        style: { left: `${x}px`, top: `${y}px`, width: `${nodeWidth}px`, height: `${NODE_HEIGHT}px` },
      },
      h("strong.mono", {}, h("bdi", {}, node.name + suffix({ slot: node.event?.slot }))),
      h("span.muted", {}, [node.kind, node.event && signature(node.event)].filter(Boolean).join(" · ")),
      node.event
        ? [h("span.row", {}, badges(node.event.stats)), h("span.mono.range", {}, range(node.event.stats))]
        : h("span.muted", {}, "not recorded"),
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
  const element = h("div.stack");

  async function refresh(signal) {
    const { step, occurrence } = place();
    const graph = await get("graph", { ...job(), name, slot, step, occurrence }, signal);
    pin({ step: graph.step });
    const width = element.clientWidth - 34;
    show(element, [graph, width, gateState()], () => [
      h(
        "div.row",
        {},
        h("h1.mono", {}, name),
        graph.step !== null && h("span.muted", {}, `at step ${count(graph.step)}`),
        graph.nodes[0].event?.iteration > 0 &&
          h("span.muted", {}, `iteration ${count(graph.nodes[0].event.iteration)}`),
        h("a.button.end", { href: nodeLink(graph.nodes[0], graph.step, "tensor") }, "Open its values"),
      ),
      h(`div.notice.row.${stateOf(graph.nodes[0])}`, {}, verdict(graph)),
      card(
        "Graph",
        graph.left_out > 0 &&
          h(
            "span.muted",
            {},
            `${counted(graph.left_out, "more neighbour")} left out; bad ones are kept first`,
          ),
        diagram(graph, width),
      ),
    ]);
  }

  return { element, refresh };
}
