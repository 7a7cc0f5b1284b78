// Starts the page, and keeps its frame and its current view up to date.

import { linkWithToken, poll, signIn } from "./api.js";
import { toggleTheme } from "./colors.js";
import { attempt, byId, empty, h, hideTip, select, show, toast } from "./dom.js";
import { mountFaults } from "./faults.js";
import { count } from "./format.js";
import { mountPauses, pauseAt, pauseKey } from "./pauses.js";
import { mountRules } from "./rules.js";
import {
  currentRun,
  go,
  job,
  keyOf,
  link,
  live,
  momentOf,
  on,
  place,
  refreshStatus,
  runId,
  runs,
  shownLink,
  unlessSettled,
} from "./state.js";
import { focusSearch, mountTree } from "./tree.js";
import { diffView } from "./views/diff.js";
import { graphView } from "./views/graph.js";
import { healthView } from "./views/health.js";
import { runsView, welcome } from "./views/runs.js";
import { tensorView } from "./views/tensor.js";
import { whyView } from "./views/why.js";

// A view is a function that makes {element, refresh(signal)}, and perhaps key(name).
const VIEWS = {
  health: ["Health map", healthView],
  tensor: ["Tensor", tensorView],
  graph: ["Graph", graphView],
  why: ["Why", whyView],
  diff: ["Diff", diffView],
  runs: ["Runs", runsView],
};

let view = null;
let viewIdentity = "";
let lastTensor = {};

const viewName = () => (Object.hasOwn(VIEWS, place().view) ? place().view : "health");
const tabLink = (name) => link(name, name === "tensor" || name === "graph" ? lastTensor : {});

const failure = h("div");
const refreshView = poll(async (signal) => {
  try {
    const inputs = [location.hash, innerWidth, innerHeight, viewName() === "runs" && live, runs().length];
    await view?.whenChanged(inputs, () => view.refresh(signal));
    show(failure, null, () => null);
  } catch (error) {
    if (signal.aborted || !error.kind || live.problem) throw error;
    if (error.kind !== "Offline")
      show(failure, error.message, () => empty("This cannot be shown", h("p", {}, error.message)));
  }
});

function mountView() {
  const identity = JSON.stringify([live.loaded, viewName(), job(), keyOf(place())]);
  if (identity === viewIdentity || !live.loaded) return false;
  viewIdentity = identity;
  hideTip();
  show(failure, null, () => null);
  view = { ...(currentRun() ? VIEWS[viewName()][1]() : welcome()), whenChanged: unlessSettled() };
  byId("view").replaceChildren(failure, view.element);
  byId("view").scrollTop = 0;
  return true;
}

function pickers(info, names) {
  const { run, rank } = job();
  const move = (to) => go(link(viewName(), { ...keyOf(place()), step: place().step, ...to }));
  return [
    h(
      "label",
      {},
      "Run",
      select("Run", names, run, (chosen) => move({ run: chosen, rank: null })),
    ),
    info.ranks.length > 1 &&
      h(
        "label",
        {},
        "Rank",
        select(
          "Rank",
          info.ranks.map((n) => [n, n]),
          rank,
          (chosen) => move({ rank: chosen }),
        ),
      ),
  ];
}

function connection(info) {
  if (live.problem)
    return [
      "lost",
      live.problem.kind === "Offline" ? "Listener unreachable. Reconnecting…" : live.problem.message,
    ];
  if (!info) return ["idle", live.loaded ? "Waiting for a job" : "Connecting…"];
  const shown = info.jobs.find(({ rank }) => rank === job().rank) ?? info.jobs[0];
  if (!shown) return ["idle", "Recorded; no job connected"];
  const paused = [...live.status.pauses, ...live.status.faults].some((held) => runId(held) === info.run);
  return paused
    ? ["held", `Paused at step ${count(shown.step)}`]
    : ["live", `Live at step ${count(shown.step)}`];
}

function warnings(info) {
  const dropped = Math.max(
    info?.dropped ?? 0,
    (info?.jobs ?? []).reduce((sum, one) => sum + one.dropped, 0),
  );
  return [
    ...new Set([
      live.status.record_error && `The recording cannot be written: ${live.status.record_error}`,
      dropped && `This run has dropped ${count(dropped)} tensors, so its history has gaps.`,
      ...(info?.jobs ?? []).flatMap(({ notices }) => notices),
    ]),
  ]
    .filter(Boolean)
    .slice(0, 4);
}

function drawFrame() {
  const info = currentRun();
  if (place().name !== undefined) lastTensor = { ...job(), ...keyOf(place()), ...momentOf(place()), pause: place().pause };
  if (!pauseAt(lastTensor)) delete lastTensor.pause;
  // Another job has the same names and steps, but other events.
  if (lastTensor.run !== job().run || lastTensor.rank !== job().rank)
    lastTensor = { ...job(), ...keyOf(lastTensor), step: lastTensor.step };
  const names = info && [...new Map([...runs(), info].map(({ run, label }) => [run, label]))].reverse();
  show(byId("pickers"), [names, job(), info?.ranks], () => info && pickers(info, names));
  const [state, words] = connection(info);
  show(byId("connection"), words, () => [h(`span.dot.${state}`), words]);
  const problems = warnings(info);
  show(byId("warnings"), problems, () => problems.map((text) => h("p", {}, text)));
  show(byId("tabs"), [viewName(), job(), lastTensor], () =>
    Object.entries(VIEWS).map(([name, [label]]) =>
      h("a", { href: tabLink(name), "aria-current": name === viewName() && "page" }, label),
    ),
  );
  const refused = live.problem?.kind === "Unauthorized";
  if (refused !== byId("sign-in").open) byId("sign-in")[refused ? "showModal" : "close"]();
}

function onKey(event) {
  const typing = event.target.closest("input:not([type=range]), select, dialog");
  if (typing || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  const tab = Object.keys(VIEWS)[Number(event.key) - 1];
  if (tab) go(tabLink(tab));
  else if (event.key === "/") focusSearch();
  else if (event.key === "?") byId("keys").showModal();
  else if (!pauseKey(event.key) && !view?.key?.(event.key)) return;
  event.preventDefault();
}

async function share() {
  const address = linkWithToken(".", {}) + shownLink();
  // Browsers keep the clipboard from plain HTTP beyond loopback.
  if (!navigator.clipboard) return void prompt("Copy this link", address);
  await navigator.clipboard.writeText(address);
  toast("Link copied. It carries the token: whoever has it can read tensors and pause jobs.");
}

mountTree();
mountRules();
mountPauses();
mountFaults();
on("status", () => {
  drawFrame();
  if (mountView()) refreshView();
});
on("place", () => {
  drawFrame();
  mountView();
  refreshView();
});
on("theme", () => {
  viewIdentity = "";
  mountView();
  refreshView();
});
on("stale", () => {
  if (view) view.whenChanged = unlessSettled();
  refreshView();
});
addEventListener("resize", refreshView);
addEventListener("keydown", onKey);
byId("share").addEventListener("click", attempt(share));
byId("theme").addEventListener("click", toggleTheme);
byId("help").addEventListener("click", () => byId("keys").showModal());
byId("sign-in").addEventListener("submit", (event) => {
  signIn(event.target.elements.token.value);
  event.target.reset();
  byId("sign-in").querySelector(".problem").textContent = "The listener did not accept that token.";
  refreshStatus();
});
drawFrame();
