// The searchable tree of names with their gate switches. Only the rows in sight exist.

import { get, poll } from "./api.js";
import { buildTree, flatten, isEvidence, isUnder, pathsAbove, patternsOf, realTensors } from "./branches.js";
import { attempt, byId, h, select, show } from "./dom.js";
import { count, signature, title } from "./format.js";
import { MODES, isConditional, matcher, rulesOfJob, searchPattern, setGate, strongestOf } from "./gates.js";
import { go, heldFault, job, keyOf, link, live, on, place, tensorLink, unlessSettled } from "./state.js";

const ROW_HEIGHT = 28;
const OPEN_UP_TO = 60; // a tree of so few names starts unfolded

const search = h("input", {
  type: "search",
  placeholder: "Search names, * for any text",
  "aria-label": "Search tensors",
});
const total = h("span.muted");
const sheet = h("div.sheet");
const viewport = h("div.viewport", { tabindex: 0, role: "tree", "aria-label": "Tensors" }, sheet);
const advice = h("p.advice");

const folds = new Map(); // path -> whether the user left it open
let listing = { names: [], total: 0 };
let listingText = "";
let tensors = [];
let root = buildTree([]);
let rows = [];
let cursor = 0;
let edition = 0;
let revealed;
let gates = { rules: "" }; // the strongest rule of each tensor, kept until the rules change

export const focusSearch = () => search.select();
const isOpened = (tensor) => {
  const { name, slot, op } = place();
  return (
    tensor.name === name &&
    String(tensor.slot) === (slot ?? "0") &&
    (tensor.isSaved || tensor.op === (op ?? tensor.op))
  );
};
const isSelected = (row) => (row.tensor ? isOpened(row.tensor) : row.path === place().module);
const isPartial = () => listing.total > listing.names.length;

function rebuild() {
  const matches = matcher(searchPattern(search.value).toLowerCase());
  root = buildTree(
    tensors.filter(({ name }) => matches(name.toLowerCase())),
    listing.names,
  );
  const [found, all] = [root.tensors.length, listing.total - listing.names.length + tensors.length];
  total.textContent = found < all ? `${count(found)} of ${count(all)}` : count(found);
  advice.textContent = found
    ? ""
    : search.value
      ? "No name matches. Try a shorter part of it."
      : "Names appear here once a job offers them.";
  unfold();
}

function accept(fresh) {
  const text = JSON.stringify(fresh);
  if (text === listingText) return;
  [listing, listingText, tensors] = [fresh, text, realTensors(fresh.names)];
  rebuild();
  redirect();
  reveal();
}

/** A container, or a module that returns several tensors, has no value to show, but has parts. */
const redirect = attempt(async () => {
  const [{ view, name, pause }, address] = [place(), location.hash];
  const isNamed = (tensor) => tensor.name === name;
  if (view !== "tensor" || pause || !listing.names.some(isNamed) || tensors.some(isNamed)) return;
  const events = await get("events", { ...job(), name, limit: 1 });
  if (!events.length && address === location.hash)
    location.replace(link("module", { module: name.replace(/\/grad$/, "") }));
});

/** Unfolds the branches above a newly opened tensor, and scrolls to it. */
function reveal() {
  const name = place().name ?? place().module;
  if (!name || revealed === name || !root.tensors.some((tensor) => isUnder(tensor.name, name))) return;
  revealed = name;
  for (const path of pathsAbove(name)) folds.set(path, true);
  unfold();
  moveCursor(rows.findIndex(isSelected));
}

function moveCursor(index) {
  cursor = Math.min(Math.max(index, 0), rows.length - 1);
  const top = cursor * ROW_HEIGHT;
  viewport.scrollTop = Math.min(Math.max(viewport.scrollTop, top + ROW_HEIGHT - viewport.clientHeight), top);
  paint();
}

/** The layers of a model, which are what one looks for first. */
const isBlockList = ({ kind }, depth) => depth === 1 && kind === "ModuleList";

function unfold() {
  const expanded = Boolean(search.value) || root.tensors.length <= OPEN_UP_TO;
  rows = flatten(
    root,
    (branch, depth) =>
      folds.get(branch.path) ??
      (expanded || (root.children.size < 8 && (!depth || isBlockList(branch, depth)))),
  );
  cursor = Math.max(Math.min(cursor, rows.length - 1), 0);
  sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
  edition++;
  paint();
}

function paint() {
  const first = Math.max(Math.floor(viewport.scrollTop / ROW_HEIGHT) - 4, 0);
  const stop = first + Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 8;
  const rules = JSON.stringify(rulesOfJob());
  if (gates.rules !== rules) gates = { rules, find: strongestOf(rulesOfJob()), known: new WeakMap() };
  show(sheet, [edition, first, stop, rules, keyOf(place()), place().module], () =>
    rows.slice(first, stop).map((row, offset) => rowElement(row, first + offset)),
  );
  for (const element of sheet.children) element.classList.toggle("active", element.id === `row-${cursor}`);
  viewport.setAttribute("aria-activedescendant", `row-${cursor}`);
}

/** A branch's switch also covers the names that the search hides. */
const covered = (row) =>
  row.tensor || !search.value ? row.tensors : tensors.filter(({ name }) => isUnder(name, row.path));
const gated = (row) => covered(row).filter((tensor) => !isEvidence(tensor));

function size(row) {
  const [shown, all] = [row.tensors.length, covered(row).length];
  return shown < all ? `${count(shown)} of ${count(all)}` : count(all);
}

const switchGate = attempt(async (row, mode) => {
  const hasSiblings = row.tensor && listing.names.some(({ name, slot }) => name === row.tensor.name && slot);
  try {
    if (row.tensor)
      await setGate([row.tensor.name], mode, row.tensors, hasSiblings ? row.tensor.slot : undefined);
    else await setGate(patternsOf(row.path, gated(row)), mode, gated(row));
  } finally {
    edition++; // a switch that could not move goes back
    paint();
  }
});

function ruleOf(tensor) {
  if (!gates.known.has(tensor)) gates.known.set(tensor, gates.find(tensor));
  return gates.known.get(tensor);
}

function gateSwitch(row) {
  if (!gated(row).length) return null;
  const rules = [...new Set(gated(row).map(ruleOf))];
  const modes = new Set(rules.map((rule) => rule?.mode ?? "off"));
  const mode = modes.size > 1 ? "mixed" : [...modes][0];
  const options = MODES.map((name) => [name, name]);
  const conditional = mode !== "mixed" && rules.find((rule) => rule && isConditional(rule));
  if (mode === "mixed" || conditional) options.unshift(["", conditional ? `${mode} if` : mode]);
  const label = `Gate of ${row.tensor ? title(row.tensor) : patternsOf(row.path, gated(row)).join(", ")}`;
  const element = select(
    label,
    options,
    options[0][0] ? mode : "",
    (chosen) => chosen && switchGate(row, chosen),
  );
  element.classList.add("gate", mode);
  element.tabIndex = -1;
  element.title = conditional
    ? [
        conditional.when && `when ${conditional.when}`,
        conditional.every && `every ${conditional.every} steps`,
      ]
        .filter(Boolean)
        .join(", ")
    : "off: send nothing · stats: a summary · values: the whole tensor · break: send it and pause";
  return element;
}

function fold(row, open = !row.open) {
  folds.set(row.path, open);
  unfold();
}

/** A tensor that a trap has saved opens at that step, unless its values come anyway or the job is held. */
const openTensor = attempt(async (tensor) => {
  const view = place().view === "graph" ? "graph" : "tensor";
  const { name, slot } = tensor;
  if (heldFault()) return go(tensorLink({ name, slot }, {}, view));
  const isLive = ["values", "break"].includes(ruleOf(tensor)?.mode) && !isEvidence(tensor);
  if (!tensor.isSaved || isLive) return go(tensorLink(tensor, { step: place().step }, view));
  const copies = await get("events", { ...job(), name, slot, op: "DebugEvidence", limit: 100 });
  const copy = copies.find(({ step }) => String(step) === place().step) ?? copies[0];
  go(tensorLink({ name, slot }, { step: copy?.step, saved: copy && 1 }, view));
});

function activate(row) {
  if (row.tensor) return openTensor(row.tensor);
  if (!row.isModule || isSelected(row)) return fold(row);
  fold(row, true);
  go(link("module", { module: row.path }));
}

function rowElement(row, index) {
  const { tensor } = row;
  const onclick = (event) => {
    cursor = index;
    if (!tensor && event.target.closest(".twisty")) fold(row);
    else if (!event.target.closest("select")) activate(row);
  };
  return h(
    "div.tree-row",
    {
      id: `row-${index}`,
      role: "treeitem",
      "aria-level": row.depth + 1,
      "aria-expanded": tensor ? null : String(row.open),
      "aria-selected": String(isSelected(row)),
      title: tensor
        ? `${title(tensor)}\n${tensor.kind} ${signature(tensor)}`
        : `${row.path}\n${row.kind ?? ""}`,
      style: { top: `${index * ROW_HEIGHT}px`, paddingLeft: `${8 + row.depth * 14}px` },
      onclick,
    },
    h("span.twisty"),
    h("span.label", {}, row.label),
    tensor?.isSaved && h("span.saved", { title: "The trap has saved a value of it" }, "saved"),
    h("span.meta", {}, tensor ? signature(tensor) : row.isModule && !search.value ? row.kind : size(row)),
    gateSwitch(row),
  );
}

function onKey(event) {
  const row = rows[cursor];
  if (!row || event.target !== viewport || event.ctrlKey || event.metaKey || event.altKey) return;
  const page = Math.floor(viewport.clientHeight / ROW_HEIGHT);
  const move = {
    ArrowDown: 1,
    ArrowUp: -1,
    PageDown: page,
    PageUp: -page,
    End: rows.length,
    Home: -rows.length,
  }[event.key];
  const mode = MODES.find((name) => name[0] === event.key);
  if (move) moveCursor(cursor + move);
  else if (mode) switchGate(row, mode);
  else if (event.key === "Enter") activate(row);
  else if (!row.tensor && event.key === (row.open ? "ArrowLeft" : "ArrowRight")) fold(row);
  else if (event.key === "ArrowLeft")
    moveCursor(rows.slice(0, cursor).findLastIndex(({ depth }) => depth < row.depth));
  else return;
  event.preventDefault();
}

export function mountTree() {
  byId("tree").append(h("div.side-head", {}, h("h2", {}, "Tensors"), total), search, advice, viewport);
  let [shownJob, narrowed] = ["", false];
  const whenChanged = unlessSettled();
  const reload = poll(async (signal) => {
    // With more names than one answer holds, the listener does the searching.
    narrowed = Boolean(search.value) && (narrowed || isPartial());
    const wanted = { ...job(), search: narrowed ? searchPattern(search.value) : "*" };
    if (live.loaded) await whenChanged(wanted, async () => accept(await get("names", wanted, signal)));
  }, 2000);
  const follow = () => {
    if (shownJob !== (shownJob = JSON.stringify([live.loaded, job()]))) reload();
    reveal();
    paint();
  };
  on("status", follow);
  on("place", follow);
  on("place", redirect);
  search.addEventListener("input", () => {
    folds.clear();
    viewport.scrollTop = cursor = 0;
    rebuild();
    if (narrowed || isPartial()) reload();
  });
  search.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown" && event.key !== "Enter") return;
    event.preventDefault();
    viewport.focus();
    const leaf = rows.find(({ tensor }) => tensor);
    if (event.key === "Enter" && leaf) activate(leaf);
  });
  viewport.addEventListener("scroll", paint);
  viewport.addEventListener("keydown", onKey);
  new ResizeObserver(paint).observe(viewport);
}
