// A banner for each paused job: its tensor, an editor, and the ways to go on.

import { get, post, request } from "./api.js";
import { byId, h, show, single, toast } from "./dom.js";
import { editor } from "./editor.js";
import { badges, count, health, signature, spread, title } from "./format.js";
import { removeRule } from "./gates.js";
import { isOwn, ownPauses } from "./session.js";
import { adjust, announce, go, live, on, place, refreshStatus, runId, tensorLink } from "./state.js";

const SHOWN = 3;
const HURRY_SECONDS = 30;
const banners = new Map(); // a pause's key -> its banner
const [losses, others] = [h("div"), h("div")];
const list = h("div", {}, others);

const heldPause = (id) => live.status.pauses.find((pause) => pause.id === Number(id));
const isOwnPause = ({ id }) => ownPauses.includes(id);
const valueLink = (pause) => tensorLink(pause, { run: runId(pause), rank: pause.rank, pause: pause.id });

/** The pause that a place means. A restarted listener gives its id to another tensor. */
export function pauseAt(where) {
  const pause = heldPause(where.pause);
  const fields = pause && [...new URLSearchParams(valueLink(pause).slice(1))];
  return fields?.every(([field, value]) => field === "view" || String(where[field]) === value) ? pause : null;
}

const whereabouts = (pause) =>
  `${pause.run}, rank ${pause.rank}, step ${count(pause.step)}${pause.request ? `, request ${pause.request}` : ""}`;

function timeLeft(seconds) {
  if (!Number.isFinite(seconds)) return "";
  const time = seconds < 7200 ? `${count(Math.floor(seconds))} s` : `${count(Math.floor(seconds / 3600))} h`;
  return `${time} until the job goes on unchanged`;
}

function makeBanner(first) {
  const { id, key } = first;
  const [summary, actions, clock] = [h("span.row"), h("div.row.actions"), h("span", { role: "timer" })];
  const problem = h("span.problem", { role: "alert" });
  const form = editor(change, drawActions);
  let pause = first; // as the status last had it
  let seen = first; // the value that the user knows of: the listener refuses to act on another
  let askedRevision = null;
  let changing = Promise.resolve();
  let [isReleasing, hasEnded, refusal] = [false, false, null];

  async function send(route, body) {
    const { revision } = seen;
    try {
      seen = await (await request("POST", `pauses/${id}/${route}`, { revision }, { body })).json();
      problem.textContent = seen.revision === revision ? "That changes nothing." : "";
      return true;
    } catch (error) {
      problem.textContent = error.message;
      return false;
    } finally {
      refreshStatus().then(() => announce("stale"));
    }
  }

  function change(route, body) {
    return (changing = changing.then(() => send(route, body)));
  }

  async function goOn(how, lastTime) {
    await changing;
    if (how !== "skip" && form.isUnapplied() && !(await form.apply())) return;
    const { edits, revision } = seen;
    const { unconfirmed } = await post(`pauses/${id}/${how}`, {}, { revision });
    if (lastTime) await Promise.all(live.status.rules.filter(isOwn).map(removeRule));
    if (how === "skip")
      toast(`The job goes on${edits ? " without the edit" : ""}, and drops this step's update.`);
    else if (unconfirmed) toast("Your edit was sent, but the job has not confirmed that it took it.");
    else if (edits)
      toast(`The job goes on with your edit of ${title(pause)}. History keeps the value that it sent.`);
    return true;
  }

  async function release(how, lastTime) {
    if (isReleasing) return;
    isReleasing = true;
    try {
      isReleasing = Boolean(await goOn(how, lastTime));
    } catch (error) {
      isReleasing = false;
      problem.textContent = error.message;
      if (error.kind === "PauseEnded") refusal = error.message;
    }
    if (hasEnded) end(); // again, now that the answer is known
    refreshStatus();
  }

  function drawActions() {
    const [own, isEdited, isUnapplied] = [isOwnPause(pause), pause.edits > 0, form.isUnapplied()];
    const button = (style, label, title, action) =>
      h(`button.${style}`, { title, onclick: single(action) }, label);
    show(actions, [isEdited, own, isUnapplied], () => [
      !own && h("span.muted", {}, "Not this tab's rule"),
      isEdited && button("quiet", "Undo edits", null, () => change("revert")),
      // Not `single`: stepping is done in quick succession.
      h(
        "button",
        { onclick: () => release("step"), title: "Go on, and pause at the next tensor (n)" },
        isUnapplied ? "Apply and step" : "Step",
      ),
      pause.can_skip &&
        button("", "Skip the update", "Go on, and drop this step's update", () => release("skip")),
      own &&
        button("", "Continue and stop pausing", "Go on, and remove this tab's break rules", () =>
          release("resume", true),
        ),
      button(
        "primary",
        isUnapplied ? "Apply and continue" : isEdited ? "Continue with edit" : "Continue unchanged",
        "Go on to the next pause (c)",
        () => release("resume"),
      ),
    ]);
  }

  async function drawSummary({ revision, edits, editable, read_only }) {
    const isFirst = summary.childElementCount === 0;
    const { event } = await get("tensor", { pause: id, revision });
    if (askedRevision !== revision) return;
    seen = { revision, edits };
    if (isFirst && !form.isUnapplied() && health(event.stats) === "finite") form.choose("...");
    show(summary, revision, () => [
      h("span.mono.muted", {}, signature(event)),
      badges(event.stats),
      h("span.mono", {}, spread(event.stats, event.dtype)),
      edits > 0 && h("span.badge.edited", {}, "edited"),
      !editable && h("span.muted", {}, `This tensor cannot be edited: ${read_only}.`),
    ]);
  }

  function update(newest) {
    pause = newest;
    form.element.hidden = !pause.editable;
    clock.textContent = timeLeft(pause.seconds_left);
    clock.className = pause.seconds_left < HURRY_SECONDS ? "problem" : "muted";
    drawActions();
    if (askedRevision === pause.revision) return;
    askedRevision = pause.revision;
    drawSummary(pause).catch(() => (askedRevision = null)); // asked again at the next status
  }

  /** Says how the pause has ended, where that has cost the user something. */
  function end() {
    element.remove();
    hasEnded = true;
    if (isReleasing) return;
    const ending = live.status.endings[key];
    const cause = ending === "timeout" ? "ran out of time" : "has ended";
    const fact = `The pause at ${title(pause)} (${whereabouts(pause)}) ${cause}`;
    const isEdited = pause.edits > 0 || seen.edits > 0;
    if (isEdited && refusal && ending === "released")
      tellLoss(`${fact} before your Continue or Step took effect: ${refusal}.`);
    else if (isEdited && !ending)
      tellLoss(`${fact}, and the listener no longer knows whether the job got the edit.`);
    else if (isEdited && ending !== "released") tellLoss(`${fact}. The job did not get the edit.`);
    else if (form.isUnapplied()) tellLoss(`${fact}. The job did not get the value that you had typed.`);
    else if (ending === "timeout") toast(`${fact}, and the job has gone on.`);
  }

  const element = h(
    "div.banner",
    { role: "region", "aria-label": `Paused at ${title(pause)}` },
    h(
      "div.row",
      {},
      h("strong.held", {}, "Paused"),
      h("a.mono", { href: valueLink(pause) }, title(pause)),
      summary,
      h("span.muted.end", {}, whereabouts(pause)),
      clock,
    ),
    h("div.row", {}, form.element, problem, actions),
  );
  const hasWork = () => pause.edits > 0 || form.isUnapplied();
  return { id, element, update, release, end, hasWork, aim: form.aim, visited: false };
}

/** Stays until it is dismissed: the user may well be away when a pause runs out. */
export function tellLoss(text) {
  const dismiss = h("button.quiet.end", { onclick: () => notice.remove() }, "Dismiss");
  const notice = h("div.banner", { role: "alert" }, h("div.row", {}, h("span.problem", {}, text), dismiss));
  losses.replaceChildren(...[...losses.children].slice(1 - SHOWN), notice);
}

function draw() {
  // Hidden, not ended: the pauses and their edits may outlast a break in the connection.
  list.hidden = Boolean(live.problem);
  if (live.problem) return;
  const all = live.status.pauses;
  for (const [key, banner] of banners) {
    if (all.some((pause) => pause.key === key)) continue;
    banners.delete(key);
    banner.end();
  }
  const pauses = [...all.filter(isOwnPause), ...all.filter((pause) => !isOwnPause(pause))];
  const shown = pauses.filter((pause, i) => i < SHOWN || banners.get(pause.key)?.hasWork());
  for (const pause of pauses) {
    if (!shown.includes(pause)) {
      banners.get(pause.key)?.element.remove();
      banners.delete(pause.key);
      continue;
    }
    if (!banners.has(pause.key)) {
      banners.set(pause.key, makeBanner(pause));
      others.before(banners.get(pause.key).element);
    }
    const banner = banners.get(pause.key);
    banner.update(pause);
    if (pause === shown[0] && isOwnPause(pause) && !banner.visited) {
      banner.visited = true;
      go(valueLink(pause));
    }
  }
  const rest = pauses.filter((pause) => !shown.includes(pause));
  show(
    others,
    rest.map(({ key }) => key),
    () =>
      rest.length > 0 &&
      h(
        "div.banner",
        {},
        h(
          "div.row",
          {},
          h("strong.held", {}, "Paused"),
          h("span.mono", {}, title(rest[0])),
          whereabouts(rest[0]),
          rest.length > 1 && `and ${rest.length - 1} more`,
        ),
      ),
  );
  if (place().pause && !pauseAt(place())) adjust({ pause: null });
}

/** Puts an element of a paused tensor into its banner's editor. */
export const aimEditor = (id, position, current) => banners.get(heldPause(id)?.key)?.aim(position, current);

export function pauseKey(key) {
  // A stray key must not release a job that someone else is studying.
  const banner = [...banners.values()].find(isOwnPause);
  const how = { c: "resume", n: "step" }[key];
  return Boolean(banner && how && banner.release(how));
}

export function mountPauses() {
  byId("pauses").append(losses, list);
  // Leaving the page ends its pauses, and their edits with them.
  addEventListener("beforeunload", (event) => {
    if ([...banners.values()].some((banner) => isOwnPause(banner) && banner.hasWork()))
      event.preventDefault();
  });
  on("status", draw);
  // From the session, not the status: a hidden tab asks for nothing, but must show its pause.
  on("session", () => (document.title = ownPauses.length ? "Paused · dbgstream" : "dbgstream"));
}
