// The searchable tree of names with their gate switches. Only the rows in sight exist.

import { get, poll } from "./api.js";
import { buildTree, flatten } from "./branches.js";
import { attempt, byId, h, select, show } from "./dom.js";
import { count, signature, title } from "./format.js";
import { MODES, isConditional, matcher, rulesOfJob, searchPattern, setGate, strongestOf } from "./gates.js";
import { go, job, live, on, place, tensorLink } from "./state.js";

const ROW_HEIGHT = 28;
const OPEN_UP_TO = 60; // a tree of so few names starts unfolded

const search = h("input", { type: "search", placeholder: "Search names, * for any text", "aria-label": "Search tensors" });
const total = h("span.muted");
const sheet = h("div.sheet");
const viewport = h("div.viewport", { tabindex: 0, role: "tree", "aria-label": "Tensors" }, sheet);
const advice = h("p.advice");

const folds = new Map(); // prefix -> whether the user left it open
let listing = { names: [], total: 0 };
let listingText = "";
let root = buildTree([]);
let rows = [];
let cursor = 0;
let edition = 0;

export const focusSearch = () => search.select();
const isPartial = () => listing.total > listing.names.length;

function rebuild() {
  const matches = matcher(searchPattern(search.value).toLowerCase());
  root = buildTree(listing.names.filter(({ name }) => matches(name.toLowerCase())));
  const found = root.tensors.length;
  total.textContent = found < listing.total ? `${count(found)} of ${count(listing.total)}` : count(found);
  advice.textContent = found ? ""
    : search.value ? "No name matches. Try a shorter part of it."
    : "Names appear here once a job offers them.";
  unfold();
}

function unfold() {
  const expanded = Boolean(search.value) || root.tensors.length <= OPEN_UP_TO;
  rows = flatten(root, (branch, depth) => folds.get(branch.prefix) ?? (expanded || (!depth && root.children.size < 8)));
  cursor = Math.max(Math.min(cursor, rows.length - 1), 0);
  sheet.style.height = `${rows.length * ROW_HEIGHT}px`;
  edition++;
  paint();
}

function paint() {
  const first = Math.max(Math.floor(viewport.scrollTop / ROW_HEIGHT) - 4, 0);
  const stop = first + Math.ceil(viewport.clientHeight / ROW_HEIGHT) + 8;
  const rules = rulesOfJob();
  show(sheet, [edition, first, stop, rules, job(), place().name, place().slot, place().op, place().step], () => {
    const ruleOf = strongestOf(rules);
    return rows.slice(first, stop).map((row, offset) => rowElement(row, first + offset, ruleOf));
  });
  for (const element of sheet.children) element.classList.toggle("active", element.id === `row-${cursor}`);
  viewport.setAttribute("aria-activedescendant", `row-${cursor}`);
}

const switchGate = attempt(async (row, mode) => {
  const hasSiblings = row.tensor && listing.names.some(({ name, slot }) => name === row.tensor.name && slot);
  try {
    await setGate(row.tensor?.name ?? `${row.prefix}*`, mode, row.tensors, hasSiblings ? row.tensor.slot : undefined);
  } finally {
    edition++; // a switch that could not move goes back
    paint();
  }
});

function gateSwitch(row, ruleOf) {
  const rules = [...new Set(row.tensors.map(ruleOf))];
  const modes = new Set(rules.map((rule) => rule?.mode ?? "off"));
  const mode = modes.size > 1 ? "mixed" : [...modes][0];
  const options = MODES.map((name) => [name, name]);
  const conditional = mode !== "mixed" && rules.find((rule) => rule && isConditional(rule));
  if (mode === "mixed" || conditional) options.unshift(["", conditional ? `${mode} if` : mode]);
  const label = `Gate of ${row.tensor ? title(row.tensor) : `${row.prefix}*`}`;
  const element = select(label, options, options[0][0] ? mode : "", (chosen) => chosen && switchGate(row, chosen));
  element.classList.add("gate", mode);
  element.tabIndex = -1;
  element.title = conditional
    ? [conditional.when && `when ${conditional.when}`, conditional.every && `every ${conditional.every} steps`].filter(Boolean).join(", ")
    : "off: send nothing · stats: a summary · values: the whole tensor · break: send it and pause";
  return element;
}

function activate(row) {
  if (row.tensor) return go(tensorLink(row.tensor, { step: place().step }, place().view === "graph" ? "graph" : "tensor"));
  folds.set(row.prefix, !row.open);
  unfold();
}

function rowElement(row, index, ruleOf) {
  const { tensor } = row;
  const onclick = (event) => {
    cursor = index;
    if (!event.target.closest("select")) activate(row);
  };
  return h("div.tree-row", {
    id: `row-${index}`,
    role: "treeitem",
    "aria-level": row.depth + 1,
    "aria-expanded": tensor ? null : String(row.open),
    "aria-selected": String(Boolean(tensor) && place().name !== undefined && title(tensor) === title(place())),
    title: tensor ? `${title(tensor)}\n${tensor.kind} ${signature(tensor)}` : `${row.prefix}*`,
    style: { top: `${index * ROW_HEIGHT}px`, paddingLeft: `${8 + row.depth * 14}px` },
    onclick,
  },
    h("span.twisty"),
    h("span.label", {}, row.label),
    h("span.meta", {}, tensor ? signature(tensor) : count(row.tensors.length)),
    gateSwitch(row, ruleOf));
}

function onKey(event) {
  const row = rows[cursor];
  if (!row || event.target !== viewport || event.ctrlKey || event.metaKey || event.altKey) return;
  const page = Math.floor(viewport.clientHeight / ROW_HEIGHT);
  const move = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: rows.length, Home: -rows.length }[event.key];
  const mode = MODES.find((name) => name[0] === event.key);
  if (move) cursor = Math.min(Math.max(cursor + move, 0), rows.length - 1);
  else if (mode) switchGate(row, mode);
  else if (event.key === "Enter" || (!row.tensor && event.key === (row.open ? "ArrowLeft" : "ArrowRight"))) activate(row);
  else if (event.key === "ArrowLeft") cursor = Math.max(rows.slice(0, cursor).findLastIndex(({ depth }) => depth < row.depth), 0);
  else return;
  event.preventDefault();
  const top = cursor * ROW_HEIGHT;
  viewport.scrollTop = Math.min(Math.max(viewport.scrollTop, top + ROW_HEIGHT - viewport.clientHeight), top);
  paint();
}

export function mountTree() {
  byId("tree").append(h("div.side-head", {}, h("h2", {}, "Tensors"), total), search, advice, viewport);
  let [shownJob, narrowed] = ["", false];
  const reload = poll(async (signal) => {
    if (!live.loaded) return;
    // With more names than one answer holds, the listener does the searching.
    narrowed = Boolean(search.value) && (narrowed || isPartial());
    const fresh = await get("names", { ...job(), pattern: narrowed ? searchPattern(search.value) : "*" }, signal);
    const text = JSON.stringify(fresh);
    if (text === listingText) return;
    [listing, listingText] = [fresh, text];
    rebuild();
  }, 2000);
  const follow = () => {
    if (shownJob !== (shownJob = JSON.stringify([live.loaded, job()]))) reload();
    paint();
  };
  on("status", follow);
  on("place", follow);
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
