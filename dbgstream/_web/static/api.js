// Requests to the listener. Paths are relative, so the page works through any tunnel.

// Every tab shares the token in `localStorage`, so a new one stays with its own tab, as the
// "candidate", until the listener has accepted it.
const linked = new URLSearchParams(location.search).get("token");
if (linked) {
  sessionStorage.setItem("candidate", linked);
  history.replaceState(null, "", location.pathname + location.hash);
}

const token = () => sessionStorage.getItem("candidate") ?? localStorage.getItem("token") ?? "";

/** Takes a token, or a whole link that holds one. */
export function signIn(text) {
  const inLink = URL.canParse(text) && new URL(text).searchParams.get("token");
  sessionStorage.setItem("candidate", inLink || text.trim());
}

function judgeCandidate(sent, response) {
  if (sent !== sessionStorage.getItem("candidate")) return;
  if (response.ok) localStorage.setItem("token", sent);
  if (response.ok || response.status === 401) sessionStorage.removeItem("candidate");
}

export function query(params) {
  const given = Object.entries(params).filter(([, value]) => value !== null && value !== undefined);
  return new URLSearchParams(given).toString();
}

export const linkWithToken = (path, params) =>
  new URL(`${path}?${query({ ...params, token: token() })}`, location).href;

/** `kind` is the name of a dbgstream error, or "Offline". */
export class Failure extends Error {
  constructor(kind, message) {
    super(message);
    this.kind = kind;
  }
}

export async function request(method, path, params = {}, options = {}) {
  const sent = token();
  // A header cannot hold the ellipsis of a link that was cut short.
  const headers = { authorization: `Bearer ${sent.replace(/[^ -~]/g, "?")}` };
  let response;
  try {
    response = await fetch(`api/${path}?${query(params)}`, { method, headers, ...options });
  } catch {
    throw new Failure("Offline", "The listener does not answer.");
  }
  judgeCandidate(sent, response);
  if (response.ok) return response;
  if (response.status === 401 && token() !== sent) return request(method, path, params, options);
  const refusal = await response.json().catch(() => ({ message: response.statusText }));
  throw new Failure(refusal.error, refusal.message);
}

export async function get(path, params, signal) {
  return (await request("GET", path, params, { signal })).json();
}

export async function post(path, body = {}, params = {}) {
  return (await request("POST", path, params, { body: JSON.stringify(body) })).json();
}

/** For `.catch`: the thing asked for is not there. */
export function nullIfMissing(error) {
  if (error.kind === "NotFound" || error.kind === "PauseEnded") return null;
  throw error;
}

/**
 * Runs `task(signal)` over and over while the tab is visible. It rests four times as long as
 * the task took, so a heavy query takes little of the listener. Returns a function that
 * abandons the current run and starts the next at once.
 */
export function poll(task, interval = 1000) {
  let timer, running;
  async function run() {
    clearTimeout(timer);
    running?.abort();
    if (document.hidden) return;
    const { signal } = (running = new AbortController());
    const started = performance.now();
    try {
      await task(signal);
    } catch (error) {
      // The poll of the status tells the user about a listener that has gone.
      if (!signal.aborted && !(error instanceof Failure)) reportError(error);
    }
    if (!signal.aborted) timer = setTimeout(run, Math.max(interval, 4 * (performance.now() - started)));
  }
  document.addEventListener("visibilitychange", run);
  queueMicrotask(run);
  return run;
}
