// Names as a tree. A branch is a prefix that ends in "." or "/", so that `prefix*` matches
// exactly its leaves. A branch with one child is merged into it.

import { suffix } from "./format.js";

export function buildTree(tensors) {
  const root = { prefix: "", children: new Map(), tensors };
  for (const tensor of tensors) {
    const parts = tensor.name.split(/(?<=[./])(?=.)/s);
    const leaf = parts.pop();
    let node = root;
    for (const part of parts) {
      if (!node.children.has(part)) {
        node.children.set(part, {
          label: part,
          prefix: node.prefix + part,
          children: new Map(),
          tensors: [],
        });
      }
      node = node.children.get(part);
      node.tensors.push(tensor);
    }
    node.children.set(tensor, { label: leaf + suffix(tensor), tensor, tensors: [tensor] });
  }
  return root;
}

/** The rows on show, given `isOpen(branch, depth)`. */
export function flatten(branch, isOpen, depth = 0, rows = []) {
  for (let node of branch.children.values()) {
    let { label } = node;
    while (node.children?.size === 1) {
      [node] = node.children.values();
      label += node.label;
    }
    const open = Boolean(node.children) && isOpen(node, depth);
    rows.push({ ...node, label, depth, open });
    if (open) flatten(node, isOpen, depth + 1, rows);
  }
  return rows;
}
