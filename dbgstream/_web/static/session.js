// This tab's break rules. They last as long as one streamed response, so closing the tab
// releases the job. They are made again after a reload or a restart of the listener.

import { Failure, post, request } from "./api.js";
import { announce, live, on, refreshStatus } from "./state.js";

let wishes = JSON.parse(sessionStorage.getItem("breaks") ?? "[]").map((rule) => ({ rule }));
let connection = null; // {stop, opened}: `opened` resolves to the session's id
export let ownPauses = [];

function remember() {
  sessionStorage.setItem("breaks", JSON.stringify(wishes.map(({ rule }) => rule)));
  if (!wishes.length) connection?.stop.abort();
}

async function follow(signal, opened) {
  const response = await request("GET", "session", {}, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let text = "", part; !(part = await reader.read()).done;) {
    const lines = (text + part.value).split("\n");
    text = lines.pop();
    if (!lines.length) continue;
    const state = JSON.parse(lines.at(-1));
    opened(state.session);
    ownPauses = state.pauses;
    announce("session");
    refreshStatus();
  }
}

function connect() {
  const stop = new AbortController();
  const opened = new Promise((resolve, reject) => {
    follow(stop.signal, resolve)
      .catch(reject)
      .finally(() => {
        reject(new Failure("Offline", "The listener has ended the session."));
        if (connection?.stop !== stop) return;
        connection = null;
        ownPauses = [];
        for (const wish of wishes) wish.id = undefined;
        announce("session");
      });
  });
  return { stop, opened };
}

async function place(wish) {
  wish.id = null; // on its way
  try {
    if (!connection || connection.stop.signal.aborted) connection = connect();
    const active = await post("rules", { ...wish.rule, session: await connection.opened });
    wish.id = active.id;
    return active;
  } catch (error) {
    wish.id = undefined;
    throw error;
  }
}

export const isOwn = (rule) => wishes.some(({ id }) => id === rule.id);

export async function addBreak(rule) {
  const wish = { rule };
  wishes.push(wish);
  try {
    return await place(wish);
  } catch (error) {
    wishes = wishes.filter((other) => other !== wish);
    throw error;
  } finally {
    remember();
  }
}

export function forget(rule) {
  wishes = wishes.filter(({ id }) => id !== rule.id);
  remember();
}

on("status", () => {
  if (live.problem) return;
  for (const wish of wishes) {
    const listed = live.status.rules.some(({ id }) => id === wish.id);
    // A failure here is tried again at the next status.
    if (wish.id === undefined) place(wish).catch(() => {});
    else if (wish.id !== null && wish.listed === wish.id && !listed) forget(wish); // removed elsewhere
    wish.listed = listed ? wish.id : undefined;
  }
});

// A page kept for the Back button would keep its connection, and so its pauses.
addEventListener("pagehide", () => connection?.stop.abort());
