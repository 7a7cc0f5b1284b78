// Jobs and recorded runs, and what to do while there are none.

import { card, empty, h, show, table } from "../dom.js";
import { count, number, title } from "../format.js";
import { findRun, hasFault, link, live, runId } from "../state.js";

function stepsOf(info) {
  const ends = [info.first_step, info.last_step, info.first_vitals_step, info.last_vitals_step];
  const steps = ends.filter((step) => step !== null);
  return steps.length ? `${count(Math.min(...steps))} to ${count(Math.max(...steps))}` : "–";
}

const loss = (amount) => (amount ? h("span.badge.inf", {}, count(amount)) : "0");

const faultBadge = (run, rank) =>
  hasFault(run, rank) && [" ", h("a.badge.nan", { href: link("why", { run, rank: null }) }, "fault")];

function jobRow(job) {
  const pause = live.status.pauses.find(({ publisher }) => publisher === job.publisher);
  const [state, words] = pause
    ? ["held", `paused at ${title(pause)} for ${Math.max(Math.round(live.status.time - pause.since), 0)} s`]
    : job.connected
      ? ["live", "running"]
      : ["idle", "disconnected"];
  return [
    h("a", { href: link("overview", { run: runId(job), rank: job.rank }) }, job.run),
    [job.rank, faultBadge(runId(job), job.rank)],
    [h(`span.dot.${state}`), words],
    count(job.step),
    number(Math.round(job.rate * 10) / 10),
    count(job.received),
    loss(job.dropped),
    h("span.muted", {}, [job.host, job.pid && `pid ${job.pid}`, job.protocol].filter(Boolean).join(" · ")),
  ];
}

const runRow = (info) => [
  [
    h("a", { href: link("overview", { run: info.run, rank: null }) }, info.run),
    faultBadge(findRun(info.run)?.run),
  ],
  new Date(info.started * 1000).toLocaleString(),
  count(info.ranks.length),
  stepsOf(info),
  count(info.events),
  loss(info.dropped),
  count(info.evicted_values),
  count(info.evicted_events),
];

export function runsView() {
  const element = h("div.stack");
  const refresh = () =>
    show(element, [live.status, live.recorded, live.faulty], () => [
      !live.about.read_only &&
        card(
          "Jobs",
          h("span.mono.muted", {}, live.status.urls.join("  ")),
          live.status.jobs.length
            ? table(
                ["Run", "Rank", "State", "Step", "Tensors/s", "Received", "Dropped", "Process"],
                live.status.jobs.map(jobRow),
              )
            : h("p.muted", {}, "No job has connected to this listener. Start one, and it appears here."),
        ),
      card(
        "Recorded runs",
        h("span.mono.muted", {}, live.about.read_only ? null : (live.status.record ?? "temporary history")),
        table(
          ["Run", "Started", "Ranks", "Steps", "Tensors", "Dropped", "Values evicted", "Tensors evicted"],
          live.recorded.toReversed().map(runRow),
        ),
      ),
    ]);
  return { element, refresh };
}

export function welcome() {
  if (live.about.read_only) return { element: empty("This recording has no run yet"), refresh() {} };
  const url = live.status.urls.find((address) => address.startsWith("unix:")) ?? live.status.urls[0];
  const element = empty(
    "Waiting for a job",
    h("p", {}, "Start a training script with no change to its code:"),
    h("pre", {}, `dbgstream run --url ${url} train.py`),
    h("p", {}, "Or tap any array yourself:"),
    h(
      "pre",
      {},
      `dbg = dbgstream.connect_sync(${JSON.stringify(url)})\nx = dbg.tap("dense/out", x)\ndbg.step()`,
    ),
    h("p", {}, "Its tensors appear here as soon as it connects."),
  );
  return { element, refresh() {} };
}
