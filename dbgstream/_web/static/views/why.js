// Where a run first went wrong, from the trap's report or from recorded statistics.

import { get, nullIfMissing } from "../api.js";
import { seriesChart } from "../charts.js";
import { card, h, prose, show, table } from "../dom.js";
import { badges, count, elements, health, number, signature, spread, title } from "../format.js";
import { ruleButton } from "../gates.js";
import { job, link, place, tensorLink } from "../state.js";
import { findingAt, findingCard, findingState, whyLink } from "./finding.js";
import { loadSamples, showSamples } from "./sample.js";
import { verdictCard } from "./story.js";

const NARROW = 860; // pixels, as in the style sheets
const OTHERS_SHOWN = 12;
const FINITE_SHOWN = 6; // of one role: a whole model can be to blame, with all its parameters

// Without an op, a trap's evidence opens with the ordinary history of its name around it.
const linkTo = (finding, tensor, view) =>
  tensorLink(
    { op: finding.op === "DebugEvidence" ? undefined : finding.op, ...tensor },
    { step: finding.step, rank: finding.rank, saved: 1 },
    view,
  );

/** The modules from the blamed one to the harm, each a link into the graph. */
export const pathLinks = (finding, current) =>
  h(
    "div.path",
    {},
    finding.path.map((module, at) => {
      const name = finding.path_names[at];
      return [
        at > 0 && h("span.muted", {}, "→"),
        name
          ? h(
              "a.mono",
              { href: linkTo(finding, { name }, "graph"), "aria-current": at === current && "step" },
              module,
            )
          : h("span.mono", {}, module),
      ];
    }),
  );

function exhibits(finding) {
  const roles = {
    "first bad": finding.tensor ? [finding.tensor] : [],
    input: finding.inputs,
    parameter: finding.parameters,
    saved: finding.evidence,
  };
  const isShown = ({ stats }, at) => at < FINITE_SHOWN || health(stats) !== "finite";
  const rows = Object.entries(roles).flatMap(([role, tensors]) =>
    tensors.filter(isShown).map((tensor) => [
      h("span.muted", {}, role),
      h("a.mono", { href: linkTo(finding, { name: tensor.name, slot: tensor.slot }) }, title(tensor)),
      h("span.mono.muted", {}, signature(tensor)),
      h("span.row", {}, badges(tensor.stats) ?? "not kept"),
      ...[spread(tensor.stats, tensor.dtype), number(tensor.stats?.mean), number(tensor.stats?.std)].map(
        (text) => h("span.mono", {}, text),
      ),
    ]),
  );
  const headings = ["Role", "Tensor", "Type", "Health", "Finite range", "Mean", "Std"];
  const more = Object.values(roles).flat().length - rows.length;
  return (
    rows.length > 0 &&
    card(
      "Its tensors at that step",
      more > 0 && h("span.muted", {}, `${count(more)} more are finite`),
      h("div.wrapping", {}, table(headings, rows)),
    )
  );
}

function runUp(finding, name, points, width) {
  const buckets = points.map(([step, text]) => {
    const absmax = Number(text);
    return {
      first_step: step,
      last_step: step,
      absmax,
      nan: Number(Number.isNaN(absmax)),
      pos_inf: Number(absmax === Infinity),
      neg_inf: 0,
    };
  });
  return card(
    `Run-up: ${name}`,
    null,
    seriesChart(buckets, { width, current: finding.step, logarithmic: true }),
  );
}

/** The text comes with the finding: the listener opens no file. */
function sourceLines({ line, code, context, context_line }) {
  const [lines, first] = context.length ? [context, context_line] : [[code], line];
  return h(
    "pre.source",
    {},
    h(
      "code",
      {},
      lines.map((text, at) =>
        h(first + at === line ? "span.blamed" : "span", {}, h("i", {}, first + at), text),
      ),
    ),
  );
}

function culpritCard({ culprit }) {
  if (!culprit) return null;
  const rows = culprit.operands.map((operand, at) => [
    at + 1,
    h("span.mono.muted", {}, operand.dtype ? signature(operand) : "number"),
    h("span.mono", {}, elements([operand.value], operand.dtype ?? "")),
    h("span.mono", {}, (operand.min !== null && spread(operand, operand.dtype ?? "")) || "–"),
  ]);
  return card(
    "Culprit",
    culprit.line > 0 && h("span.mono.muted", {}, `${culprit.file}:${culprit.line}`),
    culprit.code && sourceLines(culprit),
    h("p.call.mono", {}, culprit.call ?? culprit.op),
    rows.length > 0 && table(["Operand", "Type", "At the bad element", "Whole range"], rows),
  );
}

function samplesOf(finding, signal) {
  const { samples, step, rank, batch_rows, batch_axis: axis, fault } = finding;
  const hasRows = ({ saved, shape }) => (saved || fault) && shape[shape.length > 1 ? axis : 0] === batch_rows;
  const rowed = [finding.cause === "data" && finding.tensor, ...finding.evidence, ...finding.inputs].filter(
    (one) => one && hasRows(one),
  );
  // What an inner module was given is no sample, and is shown only for want of one.
  const data = rowed.filter(({ name }) => !name.startsWith(`${finding.module}/input`));
  const names = [...new Set((data.length ? data : rowed).map(({ name }) => name))];
  return loadSamples({ names, samples, step, rank, axis, fault }, signal);
}

const sentence = (text) => prose(`${text[0].toUpperCase()}${text.slice(1)}.`);

function sampleCard({ sample_text, samples }, tensors) {
  if (!sample_text && !samples.length) return null;
  return card(
    "Sample",
    null,
    h("p", {}, sentence(sample_text || `rows ${samples.join(", ")} of the batch`)),
    tensors.length ? showSamples(tensors) : h("p.muted", {}, "The batch is not in the recording."),
  );
}

function otherFaults(finding, marks) {
  const others = marks.filter(
    ({ kind, step }) => kind === "fault" && step !== finding.step && !finding.repeats.includes(step),
  );
  return (
    others.length > 0 &&
    card(
      "Other faults",
      others.length > OTHERS_SHOWN && h("span.muted", {}, "The overview marks them all"),
      others
        .slice(0, OTHERS_SHOWN)
        .map((mark) =>
          h("p", {}, h("a", { href: whyLink(mark) }, `Step ${count(mark.step)}`), " ", prose(mark.text)),
        ),
    )
  );
}

function report(finding, story, samples, width) {
  const facts = [
    ["Blamed", finding.module],
    ["Kind", finding.kind],
    ["Pass", finding.pass],
    ["Cause", finding.cause],
    ["Step", finding.step],
    ["Iteration", finding.iteration || null],
    ["Rank", finding.rank],
    ["Replay", finding.reproduced === null ? null : finding.reproduced ? "same fault" : "no fault"],
    ["Defined at", finding.source],
    ["Called from", finding.called_from],
  ].filter(([, value]) => value || value === 0);
  const series = Object.entries(finding.run_up).filter(([, points]) => points.length > 1);
  const asked = Number(place().step ?? finding.step);
  const isFirst = finding.step === story.finding?.step && finding.rank === story.finding.rank;
  const node = finding.path.length ? finding.path_names.find(Boolean) : finding.name;
  return [
    asked !== finding.step &&
      h(
        "p.notice",
        {},
        finding.repeats.includes(asked)
          ? `Step ${count(asked)} repeated this fault. The operands and the sample are those of step ${count(finding.step)}.`
          : `There is no report of step ${count(asked)}. This is the nearest one.`,
      ),
    findingCard(
      finding,
      isFirst ? "First fault" : "Fault",
      (finding.op !== "DebugEvidence" || finding.tensor?.saved || finding.fault) &&
        h("a.button", { href: linkTo(finding, { name: finding.name }) }, "Open the tensor"),
      node && h("a.button", { href: linkTo(finding, { name: node }, "graph") }, "Show in the graph"),
    ),
    h("div.beside", {}, culpritCard(finding), sampleCard(finding, samples)),
    finding.path.length > 1 && card("Where it went from there", null, pathLinks(finding)),
    card(
      "What happened",
      null,
      h(
        "dl.facts",
        {},
        facts.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, String(value)))),
      ),
      finding.action_text && h("p", {}, sentence(finding.action_text)),
      finding.details.map((text) => h("p", {}, prose(text))),
    ),
    exhibits(finding),
    otherFaults(finding, story.marks),
    h(
      "div.pair.even",
      {},
      series.map(([name, points]) => runUp(finding, name, points, (innerWidth > NARROW ? (width - 14) / 2 : width) - 34)),
    ),
    finding.other_ranks.length > 0 &&
      card(
        "Other ranks",
        null,
        table(
          ["Rank", "Step", "Module", "Pass", "Cause"],
          finding.other_ranks.map((other) => [
            h("a", { href: whyLink(other) }, other.rank),
            count(other.step),
            h("span.mono", {}, other.module),
            other.pass,
            other.cause,
          ]),
        ),
      ),
  ];
}

const noFault = (story) => [
  story ? verdictCard(story) : h("p.notice", {}, "Nothing is recorded of this run."),
  h(
    "div.row",
    {},
    !story?.trapped &&
      ruleButton("Watch statistics of every tensor", { pattern: "*", mode: "stats" }, "primary"),
    h("a.button", { href: link("overview") }, "Open the overview"),
  ),
];

export function whyView() {
  const element = h("div.stack");
  let sampled = {};

  async function refresh(signal) {
    const ask = (path, params) => get(path, { run: job().run, ...params }, signal).catch(nullIfMissing);
    const [chosen, story] = await Promise.all([findingAt(place().step, signal), ask("story")]);
    const finding = story?.finding && (chosen ?? (await ask("why")));
    const identity = JSON.stringify(
      finding && [finding.step, finding.rank, finding.samples, finding.evidence, finding.inputs],
    );
    if (finding && sampled.identity !== identity)
      sampled = { identity, tensors: await samplesOf(finding, signal) };
    const width = element.clientWidth;
    const shown = finding
      ? [finding, story.marks.filter(({ kind }) => kind === "fault"), place().step]
      : story?.verdict;
    show(element, [shown, width, findingState()], () =>
      finding ? report(finding, story, sampled.tensors, width) : noFault(story),
    );
  }

  return { element, refresh };
}
