// A server's requests, newest first, and the tensors of one.

import { get, nullIfMissing } from "../api.js";
import { card, empty, h, show, table } from "../dom.js";
import { badges, count, signature, spread, title } from "../format.js";
import { gateState, ruleButton, searchPattern } from "../gates.js";
import { adjust, currentRun, job, link, place, tensorLink } from "../state.js";
import { findingCard, findingState, whyLink } from "./finding.js";

const MOST_TENSORS = 500;

const requestRow = ({ request, rank, step, wall_time, events, nonfinite }) => [
  h("a.mono", { href: link("requests", { rank, request, step }) }, request),
  new Date(wall_time * 1000).toLocaleString(),
  count(step),
  count(events),
  nonfinite
    ? h("span.badge.nan", {}, `${count(nonfinite)} not finite`)
    : h("span.badge.finite", {}, "finite"),
];

const noRequests = (isFiltered) =>
  isFiltered
    ? empty("No recorded request matches")
    : empty(
        "No request is recorded",
        h(
          "p",
          {},
          "A server names its requests with ",
          h("code", {}, "pub.request(id)"),
          " or ",
          h("code", {}, "dbgstream.asgi.Middleware"),
          ". They are listed once a tensor of theirs is watched or saved.",
        ),
        ruleButton("Watch statistics of every tensor", { pattern: "*", mode: "stats" }),
      );

const eventRow = (event) => [
  h("a.mono", { href: tensorLink(event) }, title(event)),
  h("span.mono.muted", {}, signature(event)),
  h("span.row", {}, badges(event.stats)),
  h("span.mono", {}, spread(event.stats, event.dtype)),
];

async function opened({ request, step }, signal) {
  const [events, found] = await Promise.all([
    get("events", { ...job(), step, request, limit: MOST_TENSORS }, signal),
    step !== undefined && get("why", { ...job(), step }, signal).catch(nullIfMissing),
  ]);
  const finding = found && found.step === Number(step) && found;
  const draw = () => [
    h(
      "div.row",
      {},
      h("h1.mono", {}, request),
      step !== undefined && h("span.muted", {}, `step ${count(Number(step))}`),
      h("a.button.end", { href: link("requests") }, "All requests"),
    ),
    finding && findingCard(finding, "Fault", h("a.button.primary", { href: whyLink(finding) }, "See why")),
    events.length
      ? card(
          "Its tensors",
          events.length === MOST_TENSORS && h("span.muted", {}, `The first ${MOST_TENSORS}`),
          h("div.wrapping", {}, table(["Tensor", "Type", "Health", "Finite range"], events.map(eventRow))),
        )
      : empty("No tensor of this request is in the recording"),
  ];
  return [[request, step, events, finding, findingState()], draw];
}

export function requestsView() {
  const filter = (change) => adjust({ ...change, before: null });
  const search = h("input", {
    type: "search",
    placeholder: "Search ids",
    "aria-label": "Search requests",
    oninput: () => filter({ search: search.value || null }),
  });
  const onlyBad = h("input", {
    type: "checkbox",
    onchange: () => filter({ bad: onlyBad.checked ? 1 : null }),
  });
  const [list, one] = [h("div.wrapping"), h("div.stack")];
  const all = card("Requests", [h("label", {}, onlyBad, "Only with NaN or infinity"), search], list);
  const element = h("div", {}, all, one);
  let drawn;

  async function refresh(signal) {
    const here = place();
    all.hidden = here.request !== undefined;
    one.hidden = !all.hidden;
    if (all.hidden) return show(one, ...(await opened(here, signal)));
    if (search.value !== (here.search ?? "")) search.value = here.search ?? "";
    onlyBad.checked = Boolean(here.bad);
    // A busy server would move the rows under the pointer.
    if (drawn === location.hash && currentRun().jobs.length && list.matches(":has(table):hover")) return;
    const wanted = {
      ...job(),
      request: searchPattern(here.search),
      nonfinite: here.bad,
      before: here.before,
    };
    const { requests, next_before } = await get("requests", wanted, signal);
    drawn = location.hash;
    show(list, [requests, next_before, drawn, gateState()], () => [
      requests.length
        ? table(["Request", "Time", "Step", "Tensors", "Health"], requests.map(requestRow))
        : noRequests(here.search || here.bad),
      h(
        "div.card-foot",
        {},
        here.before && h("a", { href: link("requests", { ...here, before: null }) }, "Newest"),
        next_before !== null &&
          h("a.end", { href: link("requests", { ...here, before: next_before }) }, "Older"),
      ),
    ]);
  }

  return { element, refresh };
}
