// The strips under the header: that the listener has ended, and what the jobs warn of.

import { byId, h, show } from "./dom.js";
import { count } from "./format.js";
import { rulesOfJob } from "./gates.js";
import { currentRun, live, on } from "./state.js";

const SHOWN = 3;
const REMEMBERED = 200;

const dismissed = () => JSON.parse(localStorage.getItem("dismissed") ?? "[]");

function dismiss(key) {
  localStorage.setItem("dismissed", JSON.stringify([...dismissed(), key].slice(-REMEMBERED)));
  draw();
}

function ended() {
  const { again, read_only } = live.about;
  if (live.problem?.kind !== "Offline" || !live.loaded) return null;
  if (read_only) return ["This page has ended. ", h("code", {}, "dbgstream view"), " brings it back."];
  if (!again) return ["The listener has ended or cannot be reached. It kept no recording."];
  return [
    "The job has ended or cannot be reached, and its last steps may be missing here. To get the page back: ",
    h("code", {}, again),
  ];
}

/** Each as its text, and the key under which it can be dismissed. */
function warnings(info) {
  const jobs = info?.jobs ?? [];
  const dropped = Math.max(
    info?.dropped ?? 0,
    jobs.reduce((sum, one) => sum + one.dropped, 0),
  );
  const known = dismissed();
  return [
    live.status.record_error && [`The recording cannot be written: ${live.status.record_error}`],
    dropped && [
      `This run has dropped ${count(dropped)} tensors, so its history has gaps.`,
      `${info.run} dropped`,
    ],
    ...[...new Set(jobs.flatMap(({ notices }) => notices))].map((text) => [text, `${info.run} ${text}`]),
  ].filter((warning) => warning && !known.includes(warning[1]));
}

/** Under a wide rule, nearly every model has some modules that are never called. */
function isExpected(text) {
  const named = rulesOfJob().map(({ pattern }) => pattern);
  return (
    text.startsWith("Nothing came from ") &&
    !text.includes("torch.compile") &&
    !text.split(/,? /).some((word) => named.includes(word))
  );
}

const dismissButton = (key) => key && h("button.link", { onclick: () => dismiss(key) }, "Dismiss");
const silent = h("div", { id: "silent" });

function draw() {
  const end = ended();
  const { true: quiet = [], false: all = [] } = Object.groupBy(warnings(currentRun()), ([text]) =>
    isExpected(text),
  );
  show(
    silent,
    quiet,
    () =>
      quiet.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, "Some watched tensors never came"),
        quiet.map(([text, key]) => h("p", {}, text, " ", dismissButton(key))),
      ),
  );
  show(byId("warnings"), [Boolean(end), live.about, all], () => [
    end && h("p.ended", {}, h("span", {}, end)),
    all
      .slice(0, SHOWN)
      .map(([text, key], at) =>
        h(
          "p",
          {},
          h("span", {}, text),
          at === SHOWN - 1 && all.length > SHOWN && h("span.muted", {}, `${all.length - SHOWN} more`),
          dismissButton(key),
        ),
      ),
  ]);
}

export function mountNotices() {
  byId("rules").append(silent);
  on("status", draw);
  on("place", draw);
}
