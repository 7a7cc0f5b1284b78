// One tensor: at one step, and over all steps.

import { get, linkWithToken, nullIfMissing } from "../api.js";
import { bucketsOf, histogramChart, seriesChart } from "../charts.js";
import { attempt, card, empty, h, select, show } from "../dom.js";
import { badges, count, elements, number, numbers, signature, spread, title } from "../format.js";
import { gateState, ruleButton } from "../gates.js";
import { pauseAt } from "../pauses.js";
import {
  adjust,
  currentRun,
  findRun,
  heldFault,
  job,
  keyOf,
  momentOf,
  pin,
  place,
  tensorLink,
} from "../state.js";
import { worstStep } from "../worst.js";
import { heatCard } from "./heat.js";

const FAR = 2 ** 53;
const goTo = (moment) => adjust({ ...momentOf(moment), pause: null });
const goToStep = (step) => goTo({ step });

export const chooseTensor = () => ({
  element: empty("Choose a tensor", h("p", {}, "Click a name in the tree, or a cell of the health map.")),
  refresh() {},
});

function statistics({ stats, dtype }) {
  const [min, max] = elements([stats.min, stats.max], dtype);
  const mean = numbers([stats.min, stats.mean, stats.max])[1];
  // These are of the finite values, and there may be none.
  const finite = Object.entries({ min, max, mean, std: number(stats.std) });
  const facts = [
    ...finite.map(([label, text]) => [label, spread(stats) ? text : "–"]),
    ["zeros", count(stats.zeros)],
    ["values", count(stats.count)],
  ];
  return h(
    "dl.facts",
    {},
    facts.map(([label, text]) =>
      h("div", { title: String(stats[label] ?? "") }, h("dt", {}, label), h("dd", {}, text)),
    ),
  );
}

function withoutValue(key, event) {
  if (!findRun(job().run))
    return empty("This launch is not here", h("p", {}, `The listener has nothing of ${job().run}.`));
  const open = ruleButton("Watch its values", { pattern: key.name, mode: "values" }, "primary");
  const newest =
    place().step !== undefined && h("button", { onclick: () => goToStep(null) }, "Go to the newest step");
  if (event && event.missing !== "stats only")
    return empty("No value at this step", h("p", {}, `The reason given: ${event.missing}.`), newest);
  const advice = currentRun().jobs.length
    ? `${heldFault() ? "A held job has only its weights, their gradients and the trap's evidence. " : ""}Open its gate, and values arrive from the job's next step.`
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
  let drawnAddress;
  let asked = {}; // the fault whose job was last asked for this tensor, and its answer
  const shownMoment = () =>
    tensor ? momentOf({ ...tensor.event, occurrence: tensor.occurrence }) : momentOf(place());

  const [heading, links, facts, blank, course, bins] = [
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
    { onclick: () => goTo(place().step === undefined ? shownMoment() : {}) },
    "Follow newest",
  );
  const heat = heatCard();
  const scales = [
    ["linear", "Range and mean"],
    ["log", "Magnitude, logarithmic"],
  ];
  const scalePicker = select("Scale", scales, place().scale, (scale) => adjust({ scale }));
  const courseCard = card("Over steps", scalePicker, course);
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
      facts,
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
      event?.request && `request ${event.request}`,
      selection.fault && "as the held job has it",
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
      h("a.button", { href: tensorLink(key, shownMoment(), "graph") }, "Inputs and consumers"),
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
              goTo({ step: tensor.event.step, occurrence: Math.max(target.value - 1, 0) }),
          }),
          h("span.muted", {}, `of ${count(tensor.occurrences)}`),
        ],
    );
    show(facts, event?.stats, () => event?.stats && statistics(event));
    show(
      blank,
      [event?.missing, !event, gateState(), place().step, !findRun(job().run), !heldFault()],
      () => !tensor?.histogram && withoutValue(key, event),
    );
  }

  /** What the address asks for, and a version that changes whenever its answer may. */
  async function wanted(signal) {
    const pause = pauseAt(place());
    if (pause) return { selection: { pause: pause.id, revision: pause.revision }, version: pause.revision };
    const selection = { ...job(), ...key, ...momentOf(place()) };
    const newestOfAll = { ...job(), ...key, step: selection.step, reverse: 1, limit: 1 };
    // A step is fetched again only when it has a new occurrence, however large its tensor.
    const [last] = await get("events", newestOfAll, signal);
    const held = heldFault(selection.step);
    if (held && (last?.step !== held.step || last.missing) && !Number(key.slot)) {
      const ofJob = { fault: held.id, name: key.name, rank: job().rank, step: held.step };
      if (asked.id !== held.id)
        asked = { id: held.id, found: await get("tensor", ofJob, signal).catch(nullIfMissing) };
      if (asked.found) return { selection: ofJob, version: held.id, found: asked.found };
    }
    return { selection, version: JSON.stringify([selection, last]) };
  }

  /** Parameters that mean the event which was found, whatever has arrived or been edited since. */
  function exactly(found, selection) {
    if (!found || selection.pause || selection.fault) return selection;
    return { ...selection, ...momentOf({ ...found.event, occurrence: found.occurrence }) };
  }

  async function refreshValue(signal) {
    const address = location.hash;
    if (heat.isPointedAt() && address === drawnAddress && !place().pause) return; // hold still to be read
    const fresh = await wanted(signal);
    const isKnown = tensor && fresh.version === version;
    const found =
      fresh.found ?? (isKnown ? tensor : await get("tensor", fresh.selection, signal).catch(nullIfMissing));
    if (!found && fresh.selection.pause) return; // edited or ended meanwhile: the next status says which
    const selection = exactly(found, fresh.selection);
    // The other panels change together with the heat map, which has a request of its own.
    await heat.refresh(found, selection, signal);
    signal.throwIfAborted();
    [tensor, version, drawnAddress] = [found, fresh.version, address];
    if (!selection.pause) pin(shownMoment());
    drawHeading(selection);
    const counted = tensor?.histogram?.counts.length > 0;
    spreadCard.hidden = !counted;
    show(
      bins,
      [version, element.clientWidth],
      () => counted && histogramChart(tensor.histogram, bins.clientWidth),
    );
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
    scalePicker.value = options.logarithmic ? "log" : "linear";
    const pick = attempt(async (bucket) => goToStep(await worstStep(key, bucket)));
    show(course, [buckets, options], () => buckets.length > 0 && seriesChart(buckets, { ...options, pick }));
  }

  return { element, refresh, key: (name) => (name === "[" || name === "]") && move(name === "[" ? -1 : 1) };
}
