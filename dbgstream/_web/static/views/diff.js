// Error per layer between two runs, or two ranks.

import { get } from "../api.js";
import { card, empty, h, select, show, table } from "../dom.js";
import { count, counted, number } from "../format.js";
import { adjust, announce, job, place, runs, tensorLink } from "../state.js";

const SHOWN = 400;
const AGREEMENT = ["identical", "rounding"];
const [LOWEST, HIGHEST] = [-9, Math.log10(2)]; // of the relative error, as powers of ten
const share = (error) =>
  `${100 * Math.min(Math.max((Math.log10(error) - LOWEST) / (HIGHEST - LOWEST), 0), 1)}%`;

const sides = () =>
  runs()
    .filter(({ events }) => events)
    .flatMap(({ run, ranks }) =>
      ranks.map((rank) => ({ run, rank, label: ranks.length > 1 ? `${run}, rank ${rank}` : run })),
    );

/** Side B is the current job, and A another run's same rank, unless the address says otherwise. */
function chosenSides(all) {
  const named = (run, rank) => all.find((side) => side.run === run && side.rank === Number(rank));
  const b = named(place().run_b, place().rank_b) ?? named(job().run, job().rank) ?? all.at(-1);
  const a =
    named(place().run_a, place().rank_a) ??
    all.findLast((side) => side !== b && side.rank === b.rank) ??
    all.find((side) => side !== b);
  return { a, b };
}

function layerRow(result, layer) {
  const open = (side, name, text) =>
    h("a.mono", { href: tensorLink({ name, step: layer.step }, result[side]) }, text);
  return [
    [
      open("a", layer.name, layer.name),
      " ",
      layer.name === result.first?.name && h("span.badge.nan", {}, "first"),
    ],
    open("b", layer.name_b, layer.name_b === layer.name ? "in B" : layer.name_b),
    count(layer.step),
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

function report(result) {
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
          layers.map((layer) => layerRow(result, layer)),
        ),
      ),
    unpaired("A", result.only_a),
    unpaired("B", result.only_b),
  ];
}

export function diffView() {
  const [controls, body] = [h("div.row"), h("div.stack")];
  let compared = null;

  async function refresh(signal) {
    const all = sides();
    if (all.length < 2) {
      return show(body, "alone", () =>
        empty(
          "Diff needs two runs or two ranks",
          h(
            "p",
            {},
            "Run the job again while this listener records, with the same gates open. The first tensor where they part shows here.",
          ),
        ),
      );
    }
    const chosen = chosenSides(all);
    const picker = (side) =>
      h(
        "label",
        {},
        h("strong", {}, side.toUpperCase()),
        select(
          `Side ${side.toUpperCase()}`,
          all.map(({ label }, i) => [i, label]),
          all.indexOf(chosen[side]),
          (i) => adjust({ [`run_${side}`]: all[i].run, [`rank_${side}`]: all[i].rank }),
        ),
      );
    const again = () => {
      compared = null;
      announce("stale");
    };
    show(controls, [all, chosen], () => [
      picker("a"),
      picker("b"),
      h("button", { onclick: again }, "Compare again"),
    ]);
    // Comparing reads values, so it happens once and not at every poll.
    if (compared === JSON.stringify(chosen)) return;
    show(body, "busy", () =>
      empty("Comparing…", h("p", {}, "This reads the recorded values of both sides.")),
    );
    const { a, b } = chosen;
    const result = await get(
      "diff",
      { run_a: a.run, rank_a: a.rank, run_b: b.run, rank_b: b.rank },
      signal,
    ).catch((error) => {
      if (error.kind === "Offline") throw error;
      return error;
    });
    compared = JSON.stringify(chosen);
    show(body, result, () =>
      result.kind ? empty("These cannot be compared", h("p", {}, result.message)) : report(result),
    );
  }

  return { element: h("div.stack", {}, controls, body), refresh };
}
