// Where a run first went wrong, from the trap's report or from recorded statistics.

import { get, nullIfMissing } from "../api.js";
import { seriesChart } from "../charts.js";
import { card, empty, h, show, table } from "../dom.js";
import { badges, count, number, signature, spread, title } from "../format.js";
import { gateState, pauseAgainButton, ruleButton } from "../gates.js";
import { currentRun, job, link, tensorLink } from "../state.js";

// Without an op, a trap's evidence opens with the ordinary history of its name around it.
const linkTo = (finding, tensor, view) =>
  tensorLink(
    { op: finding.op === "DebugEvidence" ? undefined : finding.op, ...tensor },
    { step: finding.step, rank: finding.rank, saved: 1 },
    view,
  );

/** The finding in one sentence, with what to do about it. */
export function findingCard(finding, ...actions) {
  return h(
    "section.notice.nan.finding",
    { "aria-label": "First fault" },
    h("span.swatch.nan", {}, "×"),
    h(
      "div",
      {},
      h(
        "strong",
        {},
        `First fault at step ${count(finding.step)}`,
        currentRun().ranks.length > 1 && `, on rank ${finding.rank}`,
      ),
      h("p", {}, finding.summary),
    ),
    h(
      "div.row.end",
      {},
      actions,
      pauseAgainButton(finding),
    ),
  );
}

function exhibits(finding) {
  const roles = {
    "first bad": finding.tensor ? [finding.tensor] : [],
    input: finding.inputs,
    parameter: finding.parameters,
    saved: finding.evidence,
  };
  const rows = Object.entries(roles).flatMap(([role, tensors]) =>
    tensors.map((tensor) => [
      h("span.muted", {}, role),
      h("a.mono", { href: linkTo(finding, { name: tensor.name, slot: tensor.slot }) }, title(tensor)),
      h("span.mono.muted", {}, signature(tensor)),
      badges(tensor.stats) ?? "not kept",
      ...[spread(tensor.stats), number(tensor.stats?.mean), number(tensor.stats?.std)].map((text) =>
        h("span.mono", {}, text),
      ),
    ]),
  );
  return (
    rows.length > 0 &&
    card(
      "Its tensors at that step",
      null,
      table(["Role", "Tensor", "Type", "Health", "Finite range", "Mean", "Std"], rows),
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

function culpritRows({ culprit, sample_text, action_text, action }) {
  const rows = [
    ["Line", culprit?.line && `${culprit.file}:${culprit.line}`],
    ["Code", culprit?.code],
    ["Op", culprit?.call ?? culprit?.op],
    ["Sample", sample_text],
    ["Action", action_text || action],
  ];
  return rows
    .filter(([, text]) => text)
    .map(([label, text]) => h("p", {}, h("span.muted", {}, `${label}: `), h("span.mono", {}, text)));
}

function report(finding, width) {
  const facts = [
    ["Blamed", finding.module],
    ["Kind", finding.kind],
    ["Pass", finding.pass],
    ["Cause", finding.cause],
    ["Step", finding.step],
    ["Iteration", finding.iteration],
    ["Rank", finding.rank],
    ["Source", finding.source],
    ["Called from", finding.called_from],
  ].filter(([, value]) => value || value === 0);
  const series = Object.entries(finding.run_up).filter(([, points]) => points.length > 1);
  return [
    findingCard(
      finding,
      h("a.button", { href: linkTo(finding, { name: finding.name }) }, "Open the tensor"),
      h("a.button", { href: linkTo(finding, { name: finding.name }, "graph") }, "Show in the graph"),
    ),
    card(
      "What happened",
      null,
      h(
        "dl.facts",
        {},
        facts.map(([label, value]) => h("div", {}, h("dt", {}, label), h("dd", {}, String(value)))),
      ),
      culpritRows(finding),
      finding.details.map((sentence) => h("p", {}, sentence)),
    ),
    exhibits(finding),
    h(
      "div.pair.even",
      {},
      series.map(([name, points]) => runUp(finding, name, points, (width - 14) / 2 - 34)),
    ),
    finding.other_ranks.length > 0 &&
      card(
        "Other ranks",
        null,
        table(
          ["Rank", "Step", "Module", "Pass", "Cause"],
          finding.other_ranks.map((other) => [
            other.rank,
            count(other.step),
            h("span.mono", {}, other.module),
            other.pass,
            other.cause,
          ]),
        ),
      ),
  ];
}

const noFault = () =>
  empty(
    "No fault seen in this run",
    h(
      "p",
      {},
      "No trap has fired, and no recorded tensor holds a NaN. Tensors with closed gates are not checked.",
    ),
    h(
      "p",
      {},
      "That is no all-clear: ",
      h("code", {}, "dbgstream why"),
      " says which steps and ranks were checked, and what was not seen.",
    ),
    h(
      "div.row",
      {},
      ruleButton("Watch statistics of every tensor", { pattern: "*", mode: "stats" }, "primary"),
      h("a.button", { href: link("health") }, "Open the health map"),
    ),
  );

export function whyView() {
  const element = h("div.stack");

  async function refresh(signal) {
    const finding = await get("why", { run: job().run }, signal).catch(nullIfMissing);
    const width = element.clientWidth;
    show(element, [finding, width, gateState()], () => (finding ? report(finding, width) : noFault()));
  }

  return { element, refresh };
}
