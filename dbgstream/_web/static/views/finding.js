// A finding in one sentence, and the way to stop the job when it comes again.

import { get, nullIfMissing } from "../api.js";
import { h, prose } from "../dom.js";
import { count, health } from "../format.js";
import { gateState, ruleButton } from "../gates.js";
import { policies, setPolicy } from "../policy.js";
import { currentRun, heldFault, job, link } from "../state.js";

export const whyLink = ({ step, rank, run }) => link("why", { run: run ?? job().run, rank, step });

/** The fault at `step`, else the one that it repeats or follows. Only a held job knows a repeat's own facts. */
export async function findingAt(step, signal) {
  const ask = (params) => get("why", params, signal).catch(nullIfMissing);
  const [recorded, held] = [await ask({ ...job(), step }), step !== undefined && heldFault(step)];
  const own = held && recorded?.step !== held.step && (await ask({ fault: held.id }));
  return own ? { ...own, fault: held.id } : recorded;
}

/** What `findingCard` depends on, for `show`. */
export const findingState = () => [gateState(), policies(), Boolean(heldFault())];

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
  if (!currentRun().jobs.length || heldFault()) return null;
  if (finding.stuck)
    return h("span.muted", {}, "The loss has stayed NaN. With spoiled weights the trap cannot pause again.");
  if (String(policies()) !== "pause")
    return h("button", { onclick: () => setPolicy("pause") }, "Pause when it happens again");
  return h("span.waiting", {}, "Will pause at its next fault");
}

/** The first fault may have been harmless, and a later one the end of the run. */
const lastFault = ({ later }) =>
  later &&
  h(
    "p.muted",
    {},
    h("a", { href: whyLink(later) }, `${later.count > 1 ? `The last of ${count(later.count)} other faults` : "Another fault"}, at step ${count(later.step)}`),
    later.action && ` · ${later.action}`,
    " · ",
    prose(later.summary),
  );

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
      h("p", {}, prose(finding.summary)),
      lastFault(finding),
    ),
    h("div.row.end", {}, actions, pauseAgain(finding)),
  );
}
