// One tensor: at one step, and over all steps.

import { get, linkWithToken, nullIfMissing } from "../api.js";
import { bucketsOf, histogramChart, seriesChart } from "../charts.js";
import { attempt, card, empty, h, select, show } from "../dom.js";
import { badges, count, number, signature, spread, title } from "../format.js";
import { gateState, ruleButton } from "../gates.js";
import { heldPause } from "../pauses.js";
import { adjust, currentRun, job, keyOf, place, tensorLink } from "../state.js";
import { worstStep } from "../worst.js";
import { heatCard } from "./heat.js";

const FAR = 2 ** 53;
const goToStep = (step) => adjust({ step, occurrence: null, pause: null });

export const chooseTensor = () => ({
  element: empty("Choose a tensor", h("p", {}, "Click a name in the tree, or a cell of the health map.")),
  refresh() {},
});

const statistics = (stats) =>
  h(
    "dl.facts",
    {},
    [
      // These are of the finite values, and there may be none.
      ...["min", "max", "mean", "std"].map((label) => [label, spread(stats) ? number(stats[label]) : "–"]),
      ["zeros", count(stats.zeros)],
      ["values", count(stats.count)],
    ].map(([label, text]) =>
      h("div", { title: String(stats[label] ?? "") }, h("dt", {}, label), h("dd", {}, text)),
    ),
  );

function withoutValue(key, event) {
  const open = ruleButton("Watch its values", { pattern: key.name, mode: "values" }, "primary");
  const newest =
    place().step !== undefined && h("button", { onclick: () => goToStep(null) }, "Go to the newest step");
  if (event && event.missing !== "stats only")
    return empty("No value at this step", h("p", {}, `The reason given: ${event.missing}.`), newest);
  const advice = currentRun().jobs.length
    ? "Open its gate, and values arrive from the job's next step."
    : "Its gate was not open for values while the job ran.";
  return empty(
    event ? "Only statistics were sent at this step" : "Nothing is recorded here",
    h("p", {}, advice),
    h("div.row", {}, open, newest),
  );
}

export function tensorView() {
  const key = keyOf(place());
  if (key.name === undefined) return chooseTensor();
  let tensor = null;
  let version = "";
  let lastSeq;

  const [heading, links, numbers, blank, course, bins] = [
    h("div.row"),
    h("div.row.end"),
    h("div"),
    h("div"),
    h("div"),
    h("div"),
  ];
  const occurrence = h("span.row");
  const stepBox = h("input.mono", {
    type: "number",
    "aria-label": "Step",
    onchange: () => goToStep(stepBox.value || null),
  });
  const newest = h(
    "button",
    { onclick: () => goToStep(place().step === undefined ? tensor?.event.step : null) },
    "Follow newest",
  );
  const heat = heatCard();
  const scales = [
    ["linear", "Range and mean"],
    ["log", "Magnitude, logarithmic"],
  ];
  const courseCard = card(
    "Over steps",
    select("Scale", scales, place().scale, (scale) => adjust({ scale })),
    course,
  );
  const spreadCard = card("Histogram", null, bins);

  const move = attempt(async (direction) => {
    const step = tensor?.event.step ?? Number(place().step ?? 0);
    const [first_step, last_step] = direction < 0 ? [-FAR, step - 1] : [step + 1, FAR];
    const [next] = await get("events", {
      ...job(),
      ...key,
      first_step,
      last_step,
      reverse: Number(direction < 0),
      limit: 1,
    });
    if (next) goToStep(next.step);
  });

  const element = h(
    "div.stack",
    {},
    h("div.row", {}, heading, links),
    h(
      "div.row",
      {},
      h(
        "span.row.stepper",
        {},
        h("span.muted", {}, "Step"),
        h("button", { "aria-label": "Previous step", onclick: () => move(-1) }, "‹"),
        stepBox,
        h("button", { "aria-label": "Next step", onclick: () => move(1) }, "›"),
        newest,
      ),
      occurrence,
      numbers,
    ),
    blank,
    heat.element,
    h("div.pair", {}, courseCard, spreadCard),
  );

  function drawHeading(selection) {
    const event = tensor?.event;
    const details = [
      event?.device.split("device:").at(-1),
      event?.iteration > 0 && `iteration ${event.iteration}`,
    ]
      .filter(Boolean)
      .join(" · ");
    show(heading, [event && [title(event), signature(event), event.stats], details], () => [
      h("h1.mono", {}, title(event ?? key)),
      event && [h("span.mono.muted", {}, signature(event), details && ` · ${details}`), badges(event.stats)],
    ]);
    show(links, [selection, Boolean(tensor?.histogram), gateState()], () => [
      !place().pause &&
        ruleButton("Pause at its next NaN", { pattern: key.name, mode: "break", when: "nan" }),
      h("a.button", { href: tensorLink(key, { step: event?.step }, "graph") }, "Inputs and consumers"),
      tensor?.histogram &&
        h("a.button", { href: linkWithToken("api/tensor/npy", selection), download: true }, "Download .npy"),
    ]);
    if (document.activeElement !== stepBox) stepBox.value = event?.step ?? place().step ?? "";
    newest.setAttribute("aria-pressed", place().step === undefined);
    show(
      occurrence,
      [tensor?.occurrence, tensor?.occurrences],
      () =>
        tensor?.occurrences > 1 && [
          h("span.muted", {}, "Occurrence"),
          h("input.mono", {
            type: "number",
            min: 1,
            max: tensor.occurrences,
            value: tensor.occurrence + 1,
            "aria-label": "Occurrence",
            onchange: ({ target }) =>
              target.validity.valid &&
              adjust({ step: tensor.event.step, occurrence: Math.max(target.value - 1, 0) }),
          }),
          h("span.muted", {}, `of ${count(tensor.occurrences)}`),
        ],
    );
    show(numbers, event?.stats, () => event?.stats && statistics(event.stats));
    show(
      blank,
      [event?.missing, !event, gateState(), place().step],
      () => !tensor?.histogram && withoutValue(key, event),
    );
  }

  async function refreshValue(signal) {
    const { pause, occurrence: chosen } = place();
    let { step } = place();
    if (!pause && tensor && heat.isPointedAt()) {
      step ??= tensor.event.step; // hold still to be read
    } else if (!pause) {
      const [last] = await get("events", { ...job(), ...key, step, reverse: 1, limit: 1 }, signal);
      step ??= last?.step;
      lastSeq = last?.seq;
    }
    const selection = pause ? { pause } : { ...job(), ...key, step: step?.toString(), occurrence: chosen };
    // A step is fetched again only when it has a new occurrence, however large its tensor.
    const wanted = JSON.stringify([selection, lastSeq, heldPause(pause)?.edits]);
    if (wanted !== version || !tensor) {
      tensor = await get("tensor", selection, signal).catch(nullIfMissing);
      version = wanted;
    }
    drawHeading(selection);
    const counted = tensor?.histogram?.counts.length > 0;
    spreadCard.hidden = !counted;
    show(
      bins,
      [version, element.clientWidth],
      () => counted && histogramChart(tensor.histogram, bins.clientWidth),
    );
    await heat.refresh(tensor, selection, version, signal);
  }

  async function refresh(signal) {
    await refreshValue(signal);
    const buckets = bucketsOf(await get("series", { ...job(), ...key, columns: 300 }, signal));
    courseCard.hidden = !buckets.length;
    const options = {
      width: course.clientWidth,
      current: tensor?.event.step,
      logarithmic: place().scale === "log",
    };
    const pick = attempt(async (bucket) => goToStep(await worstStep(key, bucket)));
    show(course, [buckets, options], () => buckets.length > 0 && seriesChart(buckets, { ...options, pick }));
  }

  return { element, refresh, key: (name) => (name === "[" || name === "]") && move(name === "[" ? -1 : 1) };
}
