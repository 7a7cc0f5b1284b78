// A banner for each paused job: its tensor, an editor, and the ways to go on.

import { get, nullIfMissing, post, request } from "./api.js";
import { attempt, byId, h, select, show, toast } from "./dom.js";
import { badges, count, health, signature, spread, title } from "./format.js";
import { removeRule } from "./gates.js";
import { isOwn, ownPauses } from "./session.js";
import { adjust, announce, go, live, on, place, refreshStatus, runId, tensorLink } from "./state.js";

const SHOWN = 3;
const banners = new Map(); // pause id -> banner
const others = h("div");

const heldPause = (id) => live.status.pauses.find((pause) => pause.id === Number(id));
const isOwnPause = ({ id }) => ownPauses.includes(id);
const valueLink = (pause) => tensorLink(pause, { run: runId(pause), rank: pause.rank, pause: pause.id });

/** The pause that a place means. A restarted listener gives its id to another tensor. */
export function pauseAt(where) {
  const pause = heldPause(where.pause);
  const fields = pause && [...new URLSearchParams(valueLink(pause).slice(1))];
  return fields?.every(([field, value]) => field === "view" || String(where[field]) === value) ? pause : null;
}

const whereabouts = (pause) => `${pause.run}, rank ${pause.rank}, step ${count(pause.step)}`;

function editor(pause, change) {
  const index = h("input.mono", { "aria-label": "Index", placeholder: "0, 2:5", size: 10, hidden: true });
  const value = h("input.mono", { "aria-label": "New value", value: "0", size: 8 });
  const choices = [
    ["nonfinite", "NaN and infinite values"],
    ["...", "every value"],
    ["index", "the values at"],
  ];
  const where = select("What to replace", choices, "nonfinite", choose);
  const file = h("input", {
    type: "file",
    accept: ".npy",
    hidden: true,
    onchange: () =>
      change(async () => {
        await request("POST", `pauses/${pause.id}/replace`, {}, { body: file.files[0] }).finally(
          () => (file.value = ""),
        );
      }),
  });

  function choose(choice) {
    where.value = choice;
    index.hidden = choice !== "index";
    index.required = !index.hidden;
  }

  function onsubmit(event) {
    event.preventDefault();
    change(() =>
      post(`pauses/${pause.id}/edit`, {
        where: index.hidden ? where.value : index.value,
        value: value.value,
      }),
    );
  }

  function aim(position, current) {
    choose(position.length ? "index" : "...");
    index.value = position.join(", ");
    value.value = current;
    value.select();
  }

  const element = h(
    "form.row",
    { onsubmit },
    "Replace",
    where,
    index,
    "with",
    value,
    h("button", {}, "Apply"),
    h("button.quiet", { type: "button", onclick: () => file.click() }, "Load .npy"),
    file,
  );
  return { element, choose, aim };
}

function makeBanner(pause) {
  const [summary, actions, problem] = [
    h("span.row"),
    h("div.row.actions"),
    h("span.problem", { role: "alert" }),
  ];
  const form = editor(pause, change);
  let shownEdits = null;

  async function change(send) {
    try {
      await send();
      problem.textContent = "";
    } catch (error) {
      problem.textContent = error.message;
    }
    await refreshStatus();
    announce("stale");
  }

  const release = attempt(async (how, lastTime) => {
    const edited = heldPause(pause.id)?.edits;
    const { unconfirmed } = await post(`pauses/${pause.id}/${how}`);
    if (lastTime) await Promise.all(live.status.rules.filter(isOwn).map(removeRule));
    if (how === "skip") toast("The job goes on, and drops this step's update.");
    else if (unconfirmed) toast("Your edit was sent, but the job has not confirmed that it took it.");
    else if (edited)
      toast(`The job goes on with your edit of ${title(pause)}. History keeps the value that it sent.`);
    refreshStatus();
  });

  const update = attempt(async ({ edits, editable, read_only, can_skip }) => {
    form.element.hidden = !editable;
    const own = isOwnPause(pause);
    show(actions, [edits, own], () => [
      !own && h("span.muted", {}, "Not this tab's rule"),
      edits > 0 &&
        h("button.quiet", { onclick: () => change(() => post(`pauses/${pause.id}/revert`)) }, "Undo edits"),
      h(
        "button",
        { onclick: () => release("step"), title: "Go on, and pause at the next tensor (n)" },
        "Step",
      ),
      can_skip &&
        h("button", { onclick: () => release("skip"), title: "Go on, and drop this step's update" }, "Skip the update"),
      own &&
        h(
          "button",
          { onclick: () => release("resume", true), title: "Go on, and remove this tab's break rules" },
          "Continue and stop pausing",
        ),
      h(
        "button.primary",
        { onclick: () => release("resume"), title: "Go on to the next pause (c)" },
        edits ? "Continue with edit" : "Continue unchanged",
      ),
    ]);
    if (shownEdits === edits) return;
    const first = shownEdits === null;
    shownEdits = edits;
    const found = await get("tensor", { pause: pause.id }).catch(nullIfMissing);
    if (!found || shownEdits !== edits) return;
    const { event } = found;
    if (first && health(event.stats) === "finite") form.choose("...");
    show(summary, [event, edits], () => [
      h("span.mono.muted", {}, signature(event)),
      badges(event.stats),
      h("span.mono", {}, spread(event.stats, event.dtype)),
      edits > 0 && h("span.badge.edited", {}, "edited"),
      !editable && h("span.muted", {}, `This tensor cannot be edited: ${read_only}.`),
    ]);
  });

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
    ),
    h("div.row", {}, form.element, problem, actions),
  );
  return { element, update, release, aim: form.aim, visited: false };
}

function draw() {
  const all = live.problem ? [] : live.status.pauses;
  const pauses = [...all.filter(isOwnPause), ...all.filter((pause) => !isOwnPause(pause))];
  const shown = pauses.slice(0, SHOWN);
  for (const [id, banner] of banners) {
    if (shown.some((pause) => pause.id === id)) continue;
    banner.element.remove();
    banners.delete(id);
  }
  for (const pause of shown) {
    if (!banners.has(pause.id)) {
      banners.set(pause.id, makeBanner(pause));
      others.before(banners.get(pause.id).element);
    }
    const banner = banners.get(pause.id);
    banner.update(pause);
    if (pause === shown[0] && isOwnPause(pause) && !banner.visited) {
      banner.visited = true;
      go(valueLink(pause));
    }
  }
  const rest = pauses.slice(SHOWN);
  show(
    others,
    rest,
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
export const aimEditor = (id, position, current) => banners.get(Number(id))?.aim(position, current);

export function pauseKey(key) {
  // A stray key must not release a job that someone else is studying.
  const banner = [...banners].find(([id]) => isOwnPause({ id }))?.[1];
  const how = { c: "resume", n: "step" }[key];
  return Boolean(banner && how && banner.release(how));
}

export function mountPauses() {
  byId("pauses").append(others);
  on("status", draw);
  // From the session, not the status: a hidden tab asks for nothing, but must show its pause.
  on("session", () => (document.title = ownPauses.length ? "Paused · dbgstream" : "dbgstream"));
}
