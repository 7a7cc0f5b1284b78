// The top of the overview: the finding or the verdict, and the symptoms, in the commands' words.

import { attempt, h, prose } from "../dom.js";
import { count } from "../format.js";
import { currentRun, link } from "../state.js";
import { findingCard } from "./finding.js";
import { loadSamples, showSamples } from "./sample.js";

const SHOWN = 3;

/** What `dbgstream why` says where it has no finding. */
export const verdictCard = ({ clear, verdict: [headline, ...reasons] }, ...more) =>
  h(
    `section.notice.finding${clear ? ".good" : ""}`,
    { "aria-label": "Verdict" },
    h(`span.swatch.${clear ? "good" : "unknown"}`, {}, clear ? "✓" : "?"),
    h("div", {}, h("strong", {}, headline), h("p.muted", {}, prose(reasons.join(" "))), more),
  );

function symptomRow(symptom) {
  const { kind, step, rank, names, samples, batch } = symptom;
  const place = h("div");
  const reveal = attempt(async () => {
    const found = await loadSamples({ names: batch, samples, step, rank });
    place.replaceChildren(
      ...(found.length ? showSamples(found) : ["The batch is no longer in the recording."]),
    );
  });
  return h(
    "li",
    {},
    h("span.swatch.symptom", {}, "!"),
    h(
      "div",
      {},
      h("strong", {}, kind.replaceAll("_", " ")),
      h("span.muted", {}, ` · step ${count(step)}`, currentRun().ranks.length > 1 && `, rank ${rank}`, " · "),
      prose(symptom.summary),
      h(
        "p.muted",
        {},
        prose(symptom.advice),
        " ",
        names.length > 0 && h("a", { href: link("module", { module: names[0], rank }) }, `Open ${names[0]}`),
        samples.length > 0 && batch.length > 0 && h("button.link", { onclick: reveal }, "Show the sample"),
      ),
      place,
    ),
  );
}

const noSymptom = ({ symptoms, judged, unseen }) =>
  !symptoms.length &&
  judged &&
  h(
    "p.muted",
    {},
    `No symptom in ${judged}. `,
    unseen.length > 0 && h("span.hint", { title: unseen.join("\n") }, "Not all was judged."),
  );

export function storyCards(story) {
  const { finding, check } = story;
  const rows = check.symptoms.map(symptomRow);
  return [
    finding
      ? findingCard(
          { ...finding, later: story.later },
          "First fault",
          h("a.button.primary", { href: link("why", { rank: finding.rank }) }, "See why"),
        )
      : verdictCard(story, noSymptom(check) || null),
    rows.length > 0 &&
      h(
        "section.notice.symptoms",
        { "aria-label": "Symptoms" },
        h("ul", {}, rows.slice(0, SHOWN)),
        rows.length > SHOWN &&
          h("details", {}, h("summary", {}, `${rows.length - SHOWN} more`), h("ul", {}, rows.slice(SHOWN))),
      ),
  ];
}
