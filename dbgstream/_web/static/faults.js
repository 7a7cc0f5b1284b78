// A banner for each job that the trap holds at a fault: the finding and the choices.

import { get, nullIfMissing, post } from "./api.js";
import { attempt, byId, h, prose, single, toast } from "./dom.js";
import { count } from "./format.js";
import { tellLoss } from "./pauses.js";
import { live, on, refreshStatus, runId } from "./state.js";
import { whyLink } from "./views/finding.js";

const SHOWN = 3;
const SLACK_SECONDS = 1; // the job's clock started before the listener heard of the hold
const CHOICES = [
  ["stop", "Stop the job", "The job stops."],
  ["continue", "Apply the update", "The job goes on with this update."],
  ["skip", "Skip the update", "The job skips this update, and goes on."],
];
const banners = new Map(); // fault id -> banner

function makeBanner(fault) {
  const [whereabouts, report] = [h("span"), h("pre")];
  const [headline, explain] = [h("summary"), h("span")];
  let [shownRanks, deadline, isDecided] = ["", Infinity, false];

  const decide = attempt(async (decision, confirmation) => {
    try {
      await post(`faults/${fault.id}`, { decision });
      isDecided = true;
      toast(confirmation);
    } finally {
      refreshStatus();
    }
  });

  const update = attempt(async ({ run, step, ranks, seconds_left }) => {
    const held = ranks.length > 1 ? `${ranks.length} ranks` : `rank ${ranks[0]}`;
    whereabouts.textContent = `${run}, ${held}, step ${count(step)}: ${count(Math.floor(seconds_left))} s left to decide`;
    deadline = Date.now() + 1000 * (seconds_left - SLACK_SECONDS);
    // A rank that is held later may be the one where the fault began.
    if (shownRanks === String(ranks)) return;
    const found = await get(`faults/${fault.id}`).catch(nullIfMissing);
    if (!found) return;
    shownRanks = String(ranks);
    headline.replaceChildren(...prose(found.report[0]));
    report.textContent = found.report.slice(1).join("\n");
    explain.replaceChildren(
      h("a.button", { href: whyLink({ ...found.finding, run: runId(fault) }) }, "See why"),
    );
  });

  /** While the tab was hidden, someone else may have decided in time: so this claims no outcome. */
  function end() {
    element.remove();
    if (!isDecided && Date.now() > deadline)
      tellLoss(
        `The time to decide at step ${count(fault.step)} of ${fault.run} is over. Without a decision, the trap skips the update if that can help, and else stops the job.`,
      );
  }

  // The next step may be held at once, and its banner would take the second of two clicks.
  const buttons = CHOICES.map(([decision, label, confirmation]) =>
    h(
      decision === "skip" ? "button.primary" : "button",
      { onclick: single(() => decide(decision, confirmation)) },
      label,
    ),
  );
  const element = h(
    "div.banner",
    { role: "region", "aria-label": "Held at a fault" },
    h("div.row", {}, h("strong.held", {}, "Held"), whereabouts, h("div.row.actions", {}, explain, buttons)),
    h("details", {}, headline, report),
  );
  return { element, update, end };
}

function draw() {
  const faults = live.problem ? [] : live.status.faults.slice(0, SHOWN);
  for (const [id, banner] of banners) {
    if (faults.some((fault) => fault.id === id)) continue;
    banner.end();
    banners.delete(id);
  }
  for (const fault of faults) {
    if (!banners.has(fault.id)) {
      banners.set(fault.id, makeBanner(fault));
      byId("pauses").prepend(banners.get(fault.id).element);
    }
    banners.get(fault.id).update(fault);
  }
}

export const mountFaults = () => on("status", draw);
