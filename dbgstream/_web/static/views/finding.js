// A finding in one sentence, and the way to stop the job when it comes again.

import { post } from "../api.js";
import { attempt, h, select, toast } from "../dom.js";
import { count, health } from "../format.js";
import { gateState, ruleButton } from "../gates.js";
import { currentRun, job, link, live, refreshStatus, runId } from "../state.js";

const POLICIES = ["continue", "skip", "pause", "stop"];

export const whyLink = ({ step, rank, run }) => link("why", { run: run ?? job().run, rank, step });

const policies = () => [...new Set(currentRun().jobs.map(({ trap }) => trap))];
const isHeld = () => live.status.faults.some((fault) => runId(fault) === job().run);

/** What `findingCard` depends on, for `show`. */
export const findingState = () => [gateState(), policies(), isHeld()];

const setPolicy = attempt(async (on_fault) => {
  const answers = await post("trap", { run: job().run, on_fault });
  const failed = answers.find(({ outcome }) => outcome !== "applied");
  if (failed) toast(`Rank ${failed.rank} has not changed its policy: ${failed.reason || failed.outcome}.`);
  else if (!answers.length) toast("The job has ended.");
  else if (on_fault === "pause") toast("The job will wait at its next fault, also if this tab is closed.");
  refreshStatus();
});

/** A trap's finding may name a tensor that exists only as evidence, so no rule would do. */
function pauseAgain(finding) {
  // The graph executor's trap has no policy, and its findings name nodes.
  if (finding.op !== "DebugEvidence" || !policies().some(Boolean)) {
    const when = health(finding.tensor?.stats) === "inf" ? "nonfinite" : "nan";
    return ruleButton(
      "Pause when it happens again",
      { pattern: finding.name, mode: "break", when },
      "primary",
    );
  }
  if (!currentRun().jobs.length || isHeld()) return null;
  if (finding.stuck)
    return h("span.muted", {}, "The loss has stayed NaN. With spoiled weights the trap cannot pause again.");
  if (String(policies()) !== "pause")
    return h("button", { onclick: () => setPolicy("pause") }, "Pause when it happens again");
  return [
    h("span.waiting", {}, "Will pause at its next fault"),
    select(
      "Policy at a fault",
      POLICIES.map((policy) => [policy, policy]),
      "pause",
      setPolicy,
    ),
  ];
}

export function findingCard(finding, title, ...actions) {
  const { culprit } = finding;
  const repeats =
    finding.repeats.length > 0 &&
    `again at step ${finding.repeats.slice(0, 3).map(count).join(", ")}${finding.repeats.length > 3 ? " and later" : ""}`;
  const where = culprit?.line > 0 && `${culprit.file.split("/").at(-1)}:${culprit.line}`;
  return h(
    "section.notice.nan.finding",
    { "aria-label": title },
    h("span.swatch.nan", {}, "×"),
    h(
      "div",
      {},
      h(
        "strong",
        {},
        `${title} at step ${count(finding.step)}`,
        currentRun().ranks.length > 1 && `, on rank ${finding.rank}`,
      ),
      h(
        "span.muted",
        {},
        [where, finding.request && `request ${finding.request}`, finding.action, repeats]
          .filter(Boolean)
          .map((text) => ` · ${text}`),
      ),
      h("p", {}, finding.summary),
    ),
    h("div.row.end", {}, actions, pauseAgain(finding)),
  );
}
