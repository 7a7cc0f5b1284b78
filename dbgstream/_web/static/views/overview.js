// The first screen: what befell the run, its curves, and the health of its layers.

import { get, nullIfMissing } from "../api.js";
import { MARKS, curveFigure, figureWidth, lineOf, stepsOf } from "../curves.js";
import { card, h, show } from "../dom.js";
import { count } from "../format.js";
import { adjust, currentRun, findRun, go, job, link, place } from "../state.js";
import { findingState, whyLink } from "./finding.js";
import { healthCard } from "./health.js";
import { candidates, overlaid, overlayPicker } from "./overlay.js";
import { storyCards } from "./story.js";

const FIRST_ROW = 3;

const zoomed = () => ({ first_step: place().first_step, last_step: place().last_step });
const zoom = (first_step, last_step) => go(link("overview", { ...place(), first_step, last_step }));

/** The marks of each run, which say whose they are if that could be in doubt. */
function marksOf(stories) {
  return [...stories].flatMap(([run, story]) => {
    const info = findRun(run);
    const whose = (rank) =>
      (stories.size > 1 ? ` in ${info?.label}` : "") + (info?.ranks.length > 1 ? ` on rank ${rank}` : "");
    return (story?.marks ?? []).map((mark) => ({ ...mark, run, whose: whose(mark.rank) }));
  });
}

export function overviewView() {
  const [top, picker, figures, foot] = [h("div.stack"), h("div.row"), h("div.figures"), h("div.card-foot")];
  const reset = h("button", { onclick: () => zoom(null, null), hidden: true }, "All steps");
  const curves = card("Training", [picker, reset], figures, foot);
  curves.hidden = true;
  const health = healthCard();
  const element = h("div.stack", {}, top, curves, health.element);
  let drawnAddress;

  function drawCurves(jobs, answers, marks, width) {
    const byName = Map.groupBy(
      answers.flatMap(({ series }, at) =>
        series.filter((one) => one.steps.length).map((one) => lineOf(one, jobs[at].label, jobs[at].color)),
      ),
      ({ name }) => name,
    );
    curves.hidden = !byName.size;
    const shown = [...byName].slice(0, place().all ? undefined : FIRST_ROW);
    const options = {
      marks,
      range: stepsOf([...byName.values()].flat(), marks),
      width: figureWidth(width, shown.length),
      zoom,
      pick: (mark) => go(whyLink(mark)),
    };
    const [more, leftOut] = [byName.size - FIRST_ROW, answers[0].left_out];
    show(figures, [answers, marks, width, place().all, jobs], () =>
      shown.map(([name, lines]) => curveFigure(name, lines, options)),
    );
    const kinds = Object.keys(MARKS)
      .reverse()
      .filter((kind) => marks.some((mark) => mark.kind === kind));
    show(foot, [kinds, more, leftOut, place().all], () => [
      h(
        "div.marks.muted",
        {},
        kinds.map((kind) => h("span", {}, h(`span.swatch.${kind}`, {}, MARKS[kind][0]), " ", MARKS[kind][1])),
      ),
      h(
        "span.muted",
        {},
        place().all && leftOut > 0 && `${count(leftOut)} series are left out: see dbgstream ls --vitals. `,
        "Drag to zoom. ",
        more > 0 &&
          h(
            "button.link",
            { onclick: () => adjust({ all: place().all ? null : 1 }) },
            place().all ? "Fewer series" : `${more} more series`,
          ),
      ),
    ]);
  }

  async function refresh(signal) {
    const [address, jobs, width] = [location.hash, overlaid(), element.clientWidth - 34];
    const tell = async (run) => [run, await get("story", { run, ...zoomed() }, signal).catch(nullIfMissing)];
    const points = Math.min(Math.max(width, 200), 2000);
    const [stories, answers, drawMap] = await Promise.all([
      Promise.all([...new Set(jobs.map(({ run }) => run))].map(tell)).then((pairs) => new Map(pairs)),
      Promise.all(jobs.map(({ run, rank }) => get("vitals", { run, rank, ...zoomed(), points }, signal))),
      health.load(signal),
    ]);
    signal.throwIfAborted();
    const story = stories.get(job().run);
    // Nothing slides away under the pointer.
    const isSteady = address === drawnAddress && currentRun().jobs.length > 0;
    const told = story && [story.finding, story.later, story.verdict, story.check.judged];
    const { symptoms } = story?.check ?? {};
    if (!(isSteady && top.querySelector("details[open], .samples, select:focus") && top.matches(":hover")))
      show(top, [told, symptoms, findingState()], () => story && storyCards(story));
    show(picker, [jobs, candidates()], overlayPicker);
    reset.hidden = place().first_step === undefined;
    if (!(isSteady && figures.matches(":hover"))) drawCurves(jobs, answers, marksOf(stories), width);
    drawMap();
    drawnAddress = address;
  }

  return { element, refresh };
}
