// What the listener last said, and where the user is. The place lives in the address's
// fragment, so that any view can be bookmarked or shared.

import { get, poll, query } from "./api.js";

const changes = new EventTarget();
export const on = (topic, handler) => changes.addEventListener(topic, () => handler());
export const announce = (topic) => changes.dispatchEvent(new Event(topic));

export const live = {
  problem: null, // why the last request for the status failed
  loaded: false,
  status: { urls: [], jobs: [], rules: [], pauses: [], faults: [] },
  recorded: [],
};

export const refreshStatus = poll(async (signal) => {
  try {
    [live.status, live.recorded] = await Promise.all([get("status", {}, signal), get("runs", {}, signal)]);
    Object.assign(live, { problem: null, loaded: true });
  } catch (error) {
    if (signal.aborted) return;
    live.problem = error;
  }
  announce("status");
});

export const place = () => ({
  view: "health",
  ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))),
});

/** Every run, oldest first, with its ranks and its connected jobs. */
export function runs() {
  const found = new Map(live.recorded.map((info) => [info.run, { ...info, jobs: [] }]));
  for (const job of live.status.jobs) {
    const info = found.get(job.run) ?? { run: job.run, ranks: [], events: 0, jobs: [] };
    info.ranks = [...new Set([...info.ranks, job.rank])].sort((a, b) => a - b);
    if (job.connected) info.jobs.push(job);
    found.set(job.run, info);
  }
  return [...found.values()];
}

/** The run that the user chose, else the newest live one, else the newest. */
export function currentRun() {
  const all = runs();
  const { run } = place();
  if (run !== undefined)
    return all.find((info) => info.run === run) ?? { run, ranks: [], events: 0, jobs: [] };
  return all.findLast((info) => info.jobs.length) ?? all.at(-1);
}

/**
 * Returns a function that runs a task unless it has already succeeded with the same `inputs`
 * on a run that has ended, and so cannot have changed.
 */
export function unlessSettled() {
  let done;
  return async (inputs, task) => {
    const state = JSON.stringify([inputs, currentRun()]);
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

/** The address of a view of the current job. */
export const link = (view, params = {}) => `#${query({ view, ...job(), ...params })}`;

export const keyOf = ({ name, slot, op }) => ({ name, slot, op });

export const tensorLink = (tensor, params = {}, view = "tensor") =>
  link(view, { ...keyOf(tensor), step: tensor.step, ...params });

export function go(address) {
  location.hash = address;
}

/** Changes part of the current place, without a new entry in the history. */
export function adjust(params) {
  location.replace(`#${query({ ...job(), ...place(), ...params })}`);
}

addEventListener("hashchange", () => announce("place"));
