// Names as a tree. A node is a path, whether "." or "/" follows it, so a module has one row,
// with its output, its gradient, its parameters and its own modules under it.

import { suffix } from "./format.js";

const GRADIENT = "/grad";
export const isEvidence = ({ op }) => op === "DebugEvidence";
const slotKey = ({ name, slot }) => `${slot} ${name}`;
const partsOf = (name) => name.split(/(?<=.)(?=[./].)/s);

/** The paths of the branches that may lie above a name. */
export const pathsAbove = (name) => partsOf(name).map((_, at, parts) => parts.slice(0, at + 1).join(""));

/**
 * The tensors that can have a value. A container has none, and a module that returns several
 * has them under its name. A trap's copy of a tensor is no row of its own, but marks it `isSaved`.
 */
export function realTensors(names) {
  const withParts = new Set();
  for (const { name, kind, dtype } of names)
    if (dtype && kind && !name.endsWith(GRADIENT))
      for (let at = name.indexOf("/"); at > 0; at = name.indexOf("/", at + 1))
        withParts.add(`${kind} ${name.slice(0, at)}`);
  // A rule for just the module's name brings its tensors as slots.
  const withSlots = new Set(names.filter(({ slot }) => slot).map(({ name }) => name));
  const isHollow = ({ name, kind, dtype, unavailable }) =>
    !dtype &&
    !withSlots.has(name) &&
    (unavailable === "the module is never called" || withParts.has(`${kind} ${name.replace(/\/grad$/, "")}`));
  const kept = names.filter((tensor) => !isHollow(tensor));
  const saved = new Set(kept.filter(isEvidence).map(slotKey));
  if (!saved.size) return kept;
  const plain = new Set(kept.filter(({ op }) => op === "DebugIdentity").map(slotKey));
  return kept
    .filter((tensor) => !isEvidence(tensor) || !plain.has(slotKey(tensor)))
    .map((tensor) => (saved.has(slotKey(tensor)) ? { ...tensor, isSaved: true } : tensor));
}

/** `names` is all that is offered, and `tensors` are those to show. */
export function buildTree(tensors, names = tensors) {
  const kinds = new Map(names.filter((tensor) => !isEvidence(tensor)).map(({ name, kind }) => [name, kind]));
  const makeNode = (part, path) => ({
    part,
    path,
    kind: kinds.get(path),
    isModule:
      kinds.has(path + GRADIENT) && kinds.has(path) && kinds.get(path) !== "Parameter" && part[0] !== "/",
    own: [],
    children: new Map(),
    tensors: [],
  });
  const root = { ...makeNode("", ""), tensors };
  for (const tensor of tensors) {
    const primal = tensor.name.endsWith(GRADIENT) && tensor.name.slice(0, -GRADIENT.length);
    let node = root;
    for (const part of partsOf(kinds.has(primal) ? primal : tensor.name)) {
      if (!node.children.has(part)) node.children.set(part, makeNode(part, node.path + part));
      node = node.children.get(part);
      node.tensors.push(tensor);
    }
    node.own.push(tensor);
  }
  return root;
}

export const isUnder = (name, path) =>
  name === path || name.startsWith(`${path}.`) || name.startsWith(`${path}/`);

/** The fewest patterns that match these tensors of a branch, and nothing outside it. */
export const patternsOf = (path, tensors) => [
  ...new Set(tensors.map(({ name }) => (name === path ? path : `${name.slice(0, path.length + 1)}*`))),
];

const ENDS = new Map([
  ["input", -1],
  ["output", 1],
]);
const isOutput = (node) => node.part[0] === "/" && node.part !== "/input";
const placeOf = (node) => (isOutput(node) ? 1 : node.part[0] === "/" ? 0 : node.kind === "Parameter" ? 2 : 3);

/** The rows on show, given `isOpen(branch, depth)`. A branch with one child is merged into it. */
export function flatten(branch, isOpen, depth = 0, rows = []) {
  const addOwn = (node, label) => {
    for (const tensor of node.own)
      rows.push({
        label:
          label +
          tensor.name.slice(node.path.length) +
          suffix(tensor.isSaved ? { slot: tensor.slot } : tensor),
        tensor,
        tensors: [tensor],
        depth,
      });
  };
  addOwn(branch, "output");
  const children = [...branch.children.values()];
  if (branch.isModule) children.sort((a, b) => placeOf(a) - placeOf(b));
  else if (!branch.path) children.sort((a, b) => (ENDS.get(a.part) ?? 0) - (ENDS.get(b.part) ?? 0));
  for (let node of children) {
    let label =
      branch.isModule && isOutput(node) ? `output${node.part}` : depth ? node.part.slice(1) : node.part;
    if (/^\.\d+$/.test(node.part) && node.isModule) label = branch.part.replace(/^[./]/, "") + node.part;
    while (node.children.size === 1 && !node.own.length && !node.isModule) {
      [node] = node.children.values();
      label += node.part;
    }
    if (!node.children.size && !(node.isModule && node.own.length > 1)) {
      addOwn(node, label);
      continue;
    }
    const open = isOpen(node, depth);
    rows.push({ ...node, label, depth, open });
    if (open) flatten(node, isOpen, depth + 1, rows);
  }
  return rows;
}
