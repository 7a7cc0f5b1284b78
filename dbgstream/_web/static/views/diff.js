// Error per layer between two runs, or two ranks.

import { get } from "../api.js";
import { card, empty, h, select, show, table } from "../dom.js";
import { count, counted, number } from "../format.js";
import { adjust, announce, findRun, job, place, runs, tensorLink } from "../state.js";

const SHOWN = 400;
const AGREEMENT = ["identical", "rounding"];
const [LOWEST, HIGHEST] = [-9, Math.log10(2)]; // of the relative error, as powers of ten
const share = (error) =>
  `${100 * Math.min(Math.max((Math.log10(error) - LOWEST) / (HIGHEST - LOWEST), 0), 1)}%`;

/** `events` are all that the run has sent: they tell when a comparison is out of date. */
const sides = () =>
  runs()
    .filter(({ events }) => events)
    .flatMap(({ run, label, ranks, events, evicted_events }) =>
      ranks.map((rank) => ({
        run,
        rank,
        events: events + evicted_events,
        label: ranks.length > 1 ? `${label}, rank ${rank}` : label,
      })),
    );

/**
 * Side B is the current job, and A another run's same rank, unless the address says otherwise.
 * A side that it names is never replaced with another, even if it is `missing`.
 */
function chosenSides(all) {
  const find = (run, rank) =>
    all.find((side) => side.run === findRun(run)?.run && (rank === undefined || side.rank === Number(rank)));
  function named(letter) {
    const [run, rank] = [place()[`run_${letter}`], place()[`rank_${letter}`]];
    if (run === undefined) return undefined;
    return find(run, rank) ?? { run, rank, missing: true, label: `${run}, rank ${rank ?? 0}` };
  }
  const b = named("b") ?? find(job().run, job().rank) ?? all.at(-1);
  const a =
    named("a") ??
    all.findLast((side) => side !== b && side.rank === b.rank) ??
    all.find((side) => side !== b);
  return { a, b };
}

/** `asked` are the parameters of the comparison. */
function layerRow(result, layer, asked) {
  function open(side, text) {
    const isA = side === "a";
    const [, name, slot, op] = (isA ? layer.key : layer.key_b).match(/^(.*):(\d+):(.*)$/s);
    const step = isA ? layer.step : layer.step + Number(asked.step_offset ?? 0);
    const tensor = { name, slot, op, step, occurrence: isA ? layer.occurrence : layer.occurrence_b };
    const href = tensorLink(tensor, { run: asked[`run_${side}`], rank: asked[`rank_${side}`] });
    return h("a.mono", { href }, text);
  }
  return [
    [open("a", layer.name), " ", layer.name === result.first?.name && h("span.badge.nan", {}, "first")],
    open("b", layer.name_b === layer.name ? "in B" : layer.name_b),
    [
      count(layer.step),
      layer.occurrence > 0 && h("span.muted", {}, `, occurrence ${count(layer.occurrence + 1)}`),
    ],
    h(
      `span.verdict.${layer.verdict}`,
      { title: layer.detail },
      layer.verdict,
      layer.basis === "stats" && " (by statistics)",
    ),
    h("span.mono", {}, number(layer.error)),
    h(
      `div.error-bar.${layer.verdict}`,
      { title: `Rounding explains up to ${number(layer.limit)}` },
      h("span", { style: { width: share(layer.error) } }),
      h("i", { style: { left: share(layer.limit) } }),
    ),
  ];
}

function report(result, asked) {
  const blamed = result.layers.findIndex(({ name }) => name === result.first?.name);
  const start = Math.max(Math.min(blamed - SHOWN / 4, result.layers.length - SHOWN), 0);
  const layers = result.layers.slice(start, start + SHOWN);
  const unpaired = (side, names) =>
    names.length > 0 &&
    card(
      `Only in ${side}: ${counted(names.length, "tensor")}`,
      null,
      h("p.mono", {}, names.slice(0, SHOWN).join(", ")),
    );
  return [
    h(
      `section.notice.${result.first ? "nan" : AGREEMENT.includes(result.verdict) ? "finite" : "inf"}`,
      { "aria-label": "Verdict" },
      h("strong.verdict", {}, result.verdict),
      h("p", {}, result.summary),
      result.caveats.map((text) => h("p.muted", {}, text)),
    ),
    layers.length > 0 &&
      card(
        "Error per layer",
        h(
          "span.muted",
          {},
          layers.length < result.layers.length &&
            `${count(layers.length)} of ${count(result.layers.length)} layers. `,
          "Bars are logarithmic; the tick is what rounding explains.",
        ),
        table(
          ["Tensor", "", "Step", "Verdict", "Relative error", ""],
          layers.map((layer) => layerRow(result, layer, asked)),
        ),
      ),
    unpaired("A", result.only_a),
    unpaired("B", result.only_b),
  ];
}

const alone = () =>
  empty(
    "Diff needs two runs or two ranks",
    h(
      "p",
      {},
      "Run the job again while this listener records, with the same gates open. The first tensor where they part shows here.",
    ),
  );

const incomparable = (reason) => empty("These cannot be compared", h("p", {}, reason));

function sidePicker(letter, all, chosen) {
  const offered = chosen.missing ? [...all, chosen] : all;
  const name = letter.toUpperCase();
  const choose = (i) => adjust({ [`run_${letter}`]: offered[i].run, [`rank_${letter}`]: offered[i].rank });
  const options = offered.map(({ label }, i) => [i, label]);
  return h(
    "label",
    {},
    h("strong", {}, name),
    select(`Side ${name}`, options, offered.indexOf(chosen), choose),
  );
}

const offsetBox = (offset) =>
  h(
    "label",
    { title: "Compare step S of A with step S + offset of B" },
    h("span.muted", {}, "Step offset"),
    h("input.mono", {
      type: "number",
      value: offset ?? 0,
      onchange: ({ target }) =>
        target.reportValidity() && adjust({ step_offset: target.valueAsNumber || null }),
    }),
  );

export function diffView() {
  const [controls, outdated, body] = [h("div.row"), h("div"), h("div.stack")];
  let compared = null; // {question, events}

  function compareAgain() {
    compared = null;
    announce("stale");
  }

  function markOutdated(isOutdated) {
    const text =
      "Out of date: more tensors have arrived since this comparison. Compare again to include them.";
    show(outdated, isOutdated, () => isOutdated && h("p.notice.inf", { role: "status" }, text));
    body.classList.toggle("outdated", isOutdated);
  }

  async function compare(asked, signal) {
    markOutdated(false);
    show(body, "busy", () =>
      empty("Comparing…", h("p", {}, "This reads the recorded values of both sides.")),
    );
    try {
      const result = await get("diff", asked, signal);
      show(body, [result, asked], () => report(result, asked));
    } catch (error) {
      if (!error.kind || error.kind === "Offline") throw error;
      show(body, error.message, () => incomparable(error.message));
    }
  }

  async function refresh(signal) {
    const all = sides();
    const { a, b } = chosenSides(all);
    if (!a || !b) return show(body, "alone", alone);
    const both = { run_a: a.run, rank_a: a.rank, run_b: b.run, rank_b: b.rank };
    // In the address, or a later run would take a side's place, here and for whoever gets the link.
    if (Object.entries(both).some(([field, value]) => value?.toString() !== place()[field]))
      return adjust(both);
    const asked = { ...both, step_offset: place().step_offset };
    show(controls, [all.map(({ run, label }) => [run, label]), asked], () => [
      sidePicker("a", all, a),
      sidePicker("b", all, b),
      offsetBox(asked.step_offset),
      h("button", { onclick: compareAgain }, "Compare again"),
    ]);
    const missing = [a, b].find((side) => side.missing);
    if (missing) {
      compared = null;
      markOutdated(false);
      return show(body, missing, () => incomparable(`No tensor of ${missing.label} is recorded here.`));
    }
    // Comparing reads values, so it happens once and not at every poll.
    const [question, events] = [JSON.stringify(asked), a.events + b.events];
    if (compared?.question === question) return markOutdated(compared.events !== events);
    compared = null;
    await compare(asked, signal);
    compared = { question, events };
  }

  return { element: h("div.stack", {}, controls, outdated, body), refresh };
}
