// One module: its vitals over steps, and its output, gradient and parameters.

import { get, nullIfMissing } from "../api.js";
import { isEvidence, realTensors } from "../branches.js";
import { curveFigure, figureWidth, lineOf, stepsOf } from "../curves.js";
import { card, empty, h, show, table } from "../dom.js";
import { badges, count, signature, spread, title } from "../format.js";
import { gateState, ruleButton } from "../gates.js";
import { go, job, place, tensorLink } from "../state.js";
import { whyLink } from "./finding.js";

const MOST_TENSORS = 24;

function roleOf({ name, kind }, module) {
  const role = kind === "Parameter" ? "parameter" : name.startsWith(`${module}/input`) ? "input" : "output";
  return name.endsWith("/grad") ? "gradient" : role;
}

/** The module's own, and not those of the modules in it. */
const isOwn = ({ name, kind }, module) =>
  name === module ||
  name.startsWith(`${module}/`) ||
  (kind === "Parameter" && name.startsWith(`${module}.`) && !name.includes(".", module.length + 1));

function tensorRow(tensor, event, module) {
  const moment = event && isEvidence(event) ? { step: event.step, saved: 1 } : {};
  return [
    h(
      "a.mono",
      { href: tensorLink({ name: tensor.name, slot: tensor.slot, ...moment }) },
      title({ ...tensor, op: null }),
    ),
    h("span.muted", {}, roleOf(tensor, module)),
    h("span.mono.muted", {}, signature(tensor)),
    event
      ? h(
          "span.row",
          {},
          badges(event.stats),
          h("span.mono", {}, spread(event.stats, event.dtype)),
          h("span.muted", {}, `${isEvidence(event) ? "saved " : ""}at step ${count(event.step)}`),
        )
      : h("span.muted", {}, tensor.unavailable || "not watched"),
    !isEvidence(tensor) &&
      !tensor.unavailable &&
      ruleButton("Watch", { pattern: tensor.name, mode: "values" }),
  ];
}

export function moduleView() {
  const element = h("div.stack");

  async function refresh(signal) {
    let { module = "" } = place();
    const offeredUnder = async () => (await get("names", { ...job(), pattern: `${module}*` }, signal)).names;
    let names = await offeredUnder();
    if (names.some(({ name, kind }) => name === module && kind === "Parameter") && module.includes(".")) {
      module = module.slice(0, module.lastIndexOf("."));
      names = await offeredUnder();
    }
    const tensors = realTensors(names)
      .filter((tensor) => isOwn(tensor, module))
      .sort((a, b) => (a.kind === "Parameter") - (b.kind === "Parameter"))
      .slice(0, MOST_TENSORS);
    const newest = async ({ name, slot }) =>
      (await get("events", { ...job(), name, slot, reverse: 1, limit: 1 }, signal))[0];
    const [{ series }, story, events] = await Promise.all([
      get("vitals", { ...job(), layer: module }, signal),
      get("story", { run: job().run }, signal).catch(nullIfMissing),
      Promise.all(tensors.map(newest)),
    ]);
    const lines = series.filter((one) => one.steps.length).map((one) => lineOf(one));
    const [marks, width] = [story?.marks ?? [], element.clientWidth - 34];
    const options = {
      marks,
      range: stepsOf(lines, marks),
      width: figureWidth(width, lines.length),
      pick: (mark) => go(whyLink(mark)),
    };
    const output = tensors.find((tensor) => roleOf(tensor, module) === "output");
    show(element, [module, tensors, events, series, marks, width, gateState()], () => [
      h(
        "div.row",
        {},
        h("h1.mono", {}, module),
        h("span.muted", {}, names.find(({ name }) => name === module)?.kind),
        story?.finding?.module === module &&
          h(
            "a.badge.nan",
            { href: whyLink(story.finding) },
            `blamed for the fault at step ${count(story.finding.step)}`,
          ),
        output &&
          h("a.button.end", { href: tensorLink({ name: output.name }, {}, "graph") }, "Inputs and consumers"),
      ),
      lines.length > 0 &&
        card(
          "Vitals",
          h("span.muted", {}, "Sampled now and then"),
          h(
            "div.figures",
            {},
            lines.map((line) => curveFigure(line.name.slice(module.length + 1), [line], options)),
          ),
        ),
      tensors.length > 0 &&
        card(
          "Tensors",
          null,
          h(
            "div.wrapping",
            {},
            table(
              ["Tensor", "Role", "Type", "Last seen", ""],
              tensors.map((tensor, at) => tensorRow(tensor, events[at], module)),
            ),
          ),
        ),
      !lines.length &&
        !tensors.length &&
        empty("It has no tensors or vitals of its own", h("p", {}, "The tree has the modules in it.")),
    ]);
  }

  return { element, refresh };
}
