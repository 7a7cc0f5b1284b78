// Starts the page, and keeps its frame and its current view up to date.

import { linkWithToken, poll, signIn } from "./api.js";
import { toggleTheme } from "./colors.js";
import { attempt, byId, empty, h, hideTip, select, show, toast } from "./dom.js";
import { mountFaults } from "./faults.js";
import { count } from "./format.js";
import { mountPauses, pauseAt, pauseKey } from "./pauses.js";
import { mountNotices } from "./notices.js";
import { mountPolicy } from "./policy.js";
import { mountRules } from "./rules.js";
import {
  currentRun,
  go,
  hasFault,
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
import { moduleView } from "./views/module.js";
import { overviewView } from "./views/overview.js";
import { requestsView } from "./views/requests.js";
import { runsView, welcome } from "./views/runs.js";
import { tensorView } from "./views/tensor.js";
import { whyView } from "./views/why.js";

// A view is a function that makes {element, refresh(signal)}, and perhaps key(name).
const VIEWS = {
  overview: ["Overview", overviewView],
  tensor: ["Tensor", tensorView],
  graph: ["Graph", graphView],
  why: ["Why", whyView],
  diff: ["Diff", diffView],
  runs: ["Runs", runsView],
  requests: ["Requests", requestsView],
  module: [null, moduleView],
};
const TABS = Object.keys(VIEWS).filter((name) => VIEWS[name][0]);

let view = null;
let viewIdentity = "";
let lastTensor = {};

const viewName = () => (Object.hasOwn(VIEWS, place().view) ? place().view : "overview");
const tabLink = (name) => link(name, name === "tensor" || name === "graph" ? lastTensor : {});

const failure = h("div");
const refreshView = poll(async (signal) => {
  try {
    const inputs = [location.hash, innerWidth, innerHeight, viewName() === "runs" && live, runs().length];
    // A run that is laid over a finished one may be live.
    if (viewName() === "overview") inputs.push(live.faulty, place().over && live.status.jobs);
    const current = view;
    if (!current) return;
    await current.whenChanged(inputs, () => current.refresh(signal));
    current.isDrawn = true;
    show(failure, null, () => null);
  } catch (error) {
    if (signal.aborted || !error.kind) throw error;
    // What was drawn before the listener went stays.
    if (error.kind === "Offline" ? !view.isDrawn : !live.problem)
      show(failure, error.message, () => empty("This cannot be shown", h("p", {}, error.message)));
  }
});

function mountView() {
  const identity = JSON.stringify([live.loaded, viewName(), job(), keyOf(place()), place().module]);
  if (identity === viewIdentity || !live.loaded) return false;
  viewIdentity = identity;
  hideTip();
  show(failure, null, () => null);
  view = { ...(currentRun() ? VIEWS[viewName()][1]() : welcome()), whenChanged: unlessSettled() };
  byId("view").replaceChildren(failure, view.element);
  byId("view").scrollTop = 0;
  return true;
}

const marked = (label, isFaulty) => (isFaulty ? `${label} × fault` : label);

function pickers(info, names) {
  const { run, rank } = job();
  const move = (to) =>
    go(link(viewName(), { ...keyOf(place()), module: place().module, step: place().step, ...to }));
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
          info.ranks.map((n) => [n, marked(n, hasFault(run, n))]),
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
  if (live.about.read_only) return ["idle", "Recording, read-only"];
  if (!info) return ["idle", live.loaded ? "Waiting for a job" : "Connecting…"];
  const shown = info.jobs.find(({ rank }) => rank === job().rank) ?? info.jobs[0];
  if (!shown) return ["idle", "Recorded; no job connected"];
  const paused = [...live.status.pauses, ...live.status.faults].some((held) => runId(held) === info.run);
  return paused
    ? ["held", `Paused at step ${count(shown.step)}`]
    : ["live", `Live at step ${count(shown.step)}`];
}

function drawFrame() {
  const info = currentRun();
  if (place().name !== undefined)
    lastTensor = { ...job(), ...keyOf(place()), ...momentOf(place()), pause: place().pause };
  if (!pauseAt(lastTensor)) delete lastTensor.pause;
  // Another job has the same names and steps, but other events.
  if (lastTensor.run !== job().run || lastTensor.rank !== job().rank)
    lastTensor = { ...job(), ...keyOf(lastTensor), step: lastTensor.step };
  const names =
    info &&
    [...new Map([...runs(), info].map(({ run, label }) => [run, marked(label, hasFault(run))]))].reverse();
  show(byId("pickers"), [names, job(), info?.ranks, live.faulty], () => info && pickers(info, names));
  const [state, words] = connection(info);
  show(byId("connection"), words, () => [h(`span.dot.${state}`), words]);
  document.body.classList.toggle("read-only", Boolean(live.about.read_only));
  show(byId("tabs"), [viewName(), job(), lastTensor], () =>
    TABS.map((name) =>
      h("a", { href: tabLink(name), "aria-current": name === viewName() && "page" }, VIEWS[name][0]),
    ),
  );
  const refused = live.problem?.kind === "Unauthorized";
  if (refused !== byId("sign-in").open) byId("sign-in")[refused ? "showModal" : "close"]();
}

function onKey(event) {
  const typing = event.target.closest("input:not([type=range]), select, dialog");
  if (typing || event.defaultPrevented || event.ctrlKey || event.metaKey || event.altKey) return;
  const tab = TABS[Number(event.key) - 1];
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
mountNotices();
mountPolicy();
on("faulty", drawFrame);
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
