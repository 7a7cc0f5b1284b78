"""Which tensors of an ONNX model are the results of the PyTorch modules that it was made from.

`torch.onnx.export(dynamo=True)` names tensors after their ops, and keeps modules as metadata.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from onnx import NodeProto

_SCOPES = "pkg.torch.onnx.name_scopes"


def module_results(
    nodes: Sequence[NodeProto], needs: Sequence[Sequence[str]], outputs: Collection[str]
) -> dict[str, list[list[str]]]:
    """By module path ("" is the model) and call: the tensors made inside and used outside.

    `needs` are each node's inputs. A call is an unbroken series of the module's nodes.
    """
    results: dict[str, list[list[str]]] = defaultdict(list)
    # For each tensor, the calls that made it: the very lists in `results`.
    makers: dict[str, dict[str, list[str]]] = {}
    current: dict[str, list[str]] = {}
    for node, inputs in zip(nodes, needs, strict=True):
        modules = _modules(node)
        # A node that names no module may end one, so what it reads is no sure result.
        if not modules or node.op_type == "Constant":
            continue
        for module in modules:
            if module not in current:
                results[module].append([])
        current = {module: results[module][-1] for module in modules}
        makers.update(dict.fromkeys(node.output, current))
        for name in inputs:
            for module, call in makers.get(name, {}).items():
                if current.get(module) is not call and name not in call:
                    call.append(name)
    for name in outputs:
        for call in makers.get(name, {}).values():
            if name not in call:
                call.append(name)
    return dict(results)


def _modules(node: NodeProto) -> list[str]:
    """Outermost first, from text such as `['', 'encoder', 'encoder.fc', 'linear_3']`."""
    text = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), "")
    return list(dict.fromkeys(re.findall("'([^']*)'", text)[:-1]))
