// What the listener last said, and where the user is. The place lives in the address's
// fragment, so that any view can be bookmarked or shared.
//
// A run goes by its full name, NAME@ID, in every link and request: the bare name passes to
// the next launch.

import { get, poll, query } from "./api.js";

const changes = new EventTarget();
export const on = (topic, handler) => changes.addEventListener(topic, () => handler());
export const announce = (topic) => changes.dispatchEvent(new Event(topic));

export const live = {
  problem: null, // why the last request for the status failed
  loaded: false,
  status: { urls: [], jobs: [], rules: [], pauses: [], faults: [] },
  recorded: [],
  about: {}, // whether the page is read-only, and the command that brings it back
  idle: {}, // by a rule's id, why it can do nothing
  faulty: {}, // by run, the ranks on which a fault began
};

export const refreshStatus = poll(async (signal) => {
  try {
    const ask = (path) => get(path, {}, signal);
    const [status, recorded, about] = await Promise.all(["status", "runs", "about"].map(ask));
    const idle = status.rules.length ? await ask("rules/idle") : {};
    Object.assign(live, { status, recorded, about, idle, problem: null, loaded: true });
  } catch (error) {
    if (signal.aborted) return;
    live.problem = error;
  }
  announce("status");
});

poll(async (signal) => {
  live.faulty = await get("faulty", {}, signal);
  announce("faulty");
}, 3000);

/** On that rank, or without one, on any. */
export const hasFault = (run, rank) => Boolean(live.faulty[run]?.some((one) => one === (rank ?? one)));

export const place = () => ({
  view: "overview",
  ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))),
});

/** The full name of the run of a job, a pause or a fault. */
export const runId = ({ run, launch }) => `${run}@${launch || "none"}`;

const unrecorded = (run, name) => ({ run, name, label: name, ranks: [], events: 0, jobs: [] });

/** Every run, oldest first, with its ranks, its connected jobs, its bare `name` and its `label`. */
export function runs() {
  const found = new Map();
  for (const info of live.recorded) {
    const ending = runId({ run: "", launch: info.launch });
    const name = info.run.endsWith(ending) ? info.run.slice(0, -ending.length) : info.run;
    found.set(name + ending, { ...info, run: name + ending, name, label: info.run, jobs: [] });
  }
  for (const job of live.status.jobs) {
    const info = found.get(runId(job)) ?? unrecorded(runId(job), job.run);
    info.ranks = [...new Set([...info.ranks, job.rank])].sort((a, b) => a - b);
    if (job.connected) info.jobs.push(job);
    found.set(info.run, info);
  }
  return [...found.values()];
}

/** The run with this full name, else the newest launch of this name. */
export function findRun(text) {
  const all = runs();
  return all.find(({ run }) => run === text) ?? all.findLast(({ label }) => label === text);
}

/** The run that the user chose, else the newest live one, else the newest. */
export function currentRun() {
  const { run } = place();
  if (run !== undefined) return findRun(run) ?? unrecorded(run, run);
  const all = runs();
  return all.findLast((info) => info.jobs.length) ?? all.at(-1);
}

/**
 * Returns a function that runs a task unless it has already succeeded with the same `inputs`
 * on a run that has ended, and so cannot have changed.
 */
export function unlessSettled() {
  let done;
  return async (inputs, task) => {
    const state = JSON.stringify([inputs, currentRun(), live.about.written, place().view === "diff" && live.recorded]);
    if (state === done && !currentRun()?.jobs.length) return;
    done = null;
    await task();
    done = state;
  };
}

export function job() {
  const info = currentRun();
  return { run: info?.run, rank: Number(place().rank ?? info?.ranks[0] ?? 0) };
}

/** The fault at which the current run is held, if it is at `step` or none is given. */
export const heldFault = (step) =>
  live.status.faults.find((fault) => runId(fault) === job().run && fault.step === Number(step ?? fault.step));

/** The address of a view of the current job, or of the one that `params` name. */
export function link(view, params = {}) {
  const wanted = { view, ...job(), ...params };
  const info = findRun(wanted.run);
  return `#${query({ ...wanted, run: info?.run ?? wanted.run, rank: wanted.rank ?? info?.ranks[0] })}`;
}

export const keyOf = ({ name, slot, op }) => ({ name, slot, op });

/**
 * What singles out one of a tensor's events. `seq` outlasts the eviction of a step's earlier
 * occurrences, but imported events have none. `saved` means the one that a trap saved.
 */
export const momentOf = ({ step, occurrence, seq, saved }) => ({ step, occurrence, seq: seq || undefined, saved });

export const tensorLink = (tensor, params = {}, view = "tensor") =>
  link(view, { ...keyOf(tensor), ...momentOf(tensor), ...params });

let pinned = {};

/** A view says what it has chosen to show where the address leaves that open. */
export function pin(params) {
  pinned = { address: location.hash, run: job().run, params };
}

/** The place, narrowed to exactly what is on show. */
export function shownPlace() {
  const isCurrent = pinned.address === location.hash && pinned.run === job().run;
  return { ...place(), ...job(), ...(isCurrent && pinned.params) };
}

export const shownLink = () => `#${query(shownPlace())}`;

export function go(address) {
  location.hash = address;
}

/** Changes part of the current place, without a new entry in the history. */
export function adjust(params) {
  location.replace(`#${query({ ...place(), ...job(), ...params })}`);
}

addEventListener("hashchange", () => announce("place"));
