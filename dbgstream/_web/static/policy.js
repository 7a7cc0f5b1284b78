// What the trap of the current run does at its next fault.

import { post } from "./api.js";
import { attempt, byId, h, select, show, toast } from "./dom.js";
import { currentRun, job, live, on, refreshStatus } from "./state.js";

const POLICIES = {
  continue: "report its next fault, and apply the update",
  skip: "skip the update at each fault",
  pause: "wait at its next fault, also if this tab is closed",
  stop: "save its last good weights at a fault, and stop",
};
let answered = 0;

/** Those of the connected ranks, each once. A rank without a trap has null. */
export const policies = () => [...new Set(currentRun()?.jobs.map(({ trap }) => trap))];

export const setPolicy = attempt(async (on_fault) => {
  try {
    const answers = await post("trap", { run: job().run, on_fault });
    const failed = answers.find(({ outcome }) => outcome !== "applied");
    if (failed) toast(`Rank ${failed.rank} has not changed its policy: ${failed.reason || failed.outcome}.`);
    else toast(answers.length ? `The job will ${POLICIES[on_fault]}.` : "The job has ended.");
  } finally {
    answered++; // a choice that was refused goes back
    refreshStatus();
  }
});

function draw() {
  const current = live.problem ? [] : policies();
  const options = Object.keys(POLICIES).map((policy) => [policy, policy]);
  const chosen = current.length > 1 ? "" : current[0];
  if (current.length > 1) options.unshift(["", "ranks differ"]);
  show(
    byId("policy"),
    [current, job().run, answered],
    () =>
      current.some(Boolean) &&
      h(
        "label",
        { title: chosen && `The job will ${POLICIES[chosen]}.` },
        "At a fault",
        select("At a fault", options, chosen, (policy) => policy && setPolicy(policy)),
      ),
  );
}

export function mountPolicy() {
  on("status", draw);
  on("place", draw);
}
