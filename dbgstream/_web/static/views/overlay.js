// Which other ranks and runs are laid over the one on show. The address holds them as `over`.

import { h, select } from "../dom.js";
import { adjust, currentRun, findRun, hasFault, job, place, runs } from "../state.js";

const MOST_LINES = 8;
const MOST_CHIPS = 9;
const RUN_CHIPS = 2; // their names are long

const idOf = ({ run, rank }) => `${rank}:${run}`;

function labelOf({ run, rank }) {
  const info = findRun(run);
  const parts = [
    (run !== job().run || info?.ranks.length < 2) && (info?.label ?? run),
    info?.ranks.length > 1 && `rank ${rank}`,
  ];
  return parts.filter(Boolean).join(", ") || run;
}

const described = (one) => ({ ...one, label: labelOf(one), isFaulty: hasFault(one.run, one.rank) });

/** The job on show, then those laid over it. */
export function overlaid() {
  const ids = new Set([idOf(job()), ...(place().over ?? "").split("\n")]);
  return [...ids]
    .map((id) => /^(\d+):(.*)$/s.exec(id))
    .filter(Boolean)
    .slice(0, MOST_LINES)
    .map(([, rank, run], color) => described({ run, rank: Number(rank), color }));
}

/** Those with a fault come first among this run's ranks, and stand for another run. */
export function candidates() {
  const ranksOf = ({ run, ranks }) =>
    ranks.map((rank) => ({ run, rank })).sort((a, b) => hasFault(b.run, b.rank) - hasFault(a.run, a.rank));
  const others = runs()
    .filter(({ run }) => run !== job().run)
    .reverse();
  return [...ranksOf(currentRun()), ...others.flatMap((info) => ranksOf(info).slice(0, 1))].map(described);
}

export function overlayPicker() {
  const chosen = overlaid();
  // From the address as it is at the click: the chips may not yet show the click before.
  const choose = (ids) => adjust({ over: [...new Set(ids)].slice(1, MOST_LINES).join("\n") || null });
  const add = (ones) => choose([...overlaid(), ...ones].map(idOf));
  const remove = (one) => choose(overlaid().map(idOf).filter((id) => id !== idOf(one)));
  const free = candidates().filter((one) => !chosen.some((other) => idOf(other) === idOf(one)));
  if (chosen.length + free.length < 2) return null;
  const chip = (one, isOn) =>
    h(
      "button.over",
      {
        "aria-pressed": String(isOn),
        disabled: isOn ? one.color === 0 : chosen.length === MOST_LINES,
        title: one.label + (one.isFaulty ? " had a fault" : ""),
        onclick: () => (isOn ? remove(one) : add([one])),
      },
      h(`span.key${isOn ? `.hue${one.color}` : ""}`),
      h("span.label", {}, one.label),
      one.isFaulty && h("span.swatch.nan", { role: "img", "aria-label": "has a fault" }, "×"),
    );
  const ranks = free.filter(({ run }) => run === job().run);
  const rest = free.slice(Math.max(Math.min(MOST_CHIPS - chosen.length, ranks.length + RUN_CHIPS), 0));
  return [
    chosen.map((one) => chip(one, true)),
    free.slice(0, free.length - rest.length).map((one) => chip(one, false)),
    chosen.length < MOST_LINES && [
      rest.length > 0 &&
        select(
          "Lay over",
          [
            ["", `${rest.length} more…`],
            ...rest.map((one, at) => [at, one.label + (one.isFaulty ? " ×" : "")]),
          ],
          "",
          (at) => add([rest[at]]),
        ),
      ranks.length > 1 &&
        h(
          "button.quiet",
          { onclick: () => add(ranks) },
          chosen.length + ranks.length > MOST_LINES ? "More ranks" : "All ranks",
        ),
    ],
  ];
}
