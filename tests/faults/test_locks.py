"""Ctrl-C must not leave a lock held, at whichever instruction it lands."""

import ast
import dis
from pathlib import Path
from types import CodeType

import dbgstream


def code_objects(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def unguarded_jumps(path):
    """Signal handlers run at a loop's jump back, which Python 3.12+ may leave out of its `with`."""
    tree = ast.parse(path.read_text())
    locked = [
        range(node.body[0].lineno, node.end_lineno + 1)
        for node in ast.walk(tree)
        if isinstance(node, ast.With) and "lock" in ast.unparse(node.items[0])
    ]
    for code in code_objects(compile(tree, path, "exec")):
        guarded = dis.Bytecode(code).exception_entries
        lines = {line for span in locked if span.start > code.co_firstlineno for line in span}
        for step in dis.get_instructions(code):
            is_jump = step.opname == "JUMP_BACKWARD" and step.positions.lineno in lines
            if is_jump and not any(entry.start <= step.offset < entry.end for entry in guarded):
                yield f"{path.name}:{step.positions.lineno}"


def test_no_loop_under_a_publishers_lock_can_skip_its_release():
    package = Path(dbgstream.__file__).parent
    paths = [*(package / "_publish").rglob("*.py"), package / "_wire/native/ring.py"]
    assert len(paths) > 10
    assert [place for path in paths for place in unguarded_jumps(path)] == []
