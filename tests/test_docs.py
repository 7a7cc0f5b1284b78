"""Every page's Python runs as one script, and every link leads somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PEERS = ("jax", "keras", "onnx", "tensorflow", "torch", "transformers")
RUNNER = """
import ast, asyncio, sys
code = compile(open("page.py").read(), "page.py", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (awaitable := eval(code, vars(sys.modules["__main__"]))) is not None:
    asyncio.run(awaitable)
"""


def code_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S))


def with_its_peers(page):
    needed = [peer for peer in PEERS if re.search(rf"^(import|from) {peer}", code_of(page), re.M)]
    return pytest.param(page, id=page.name, marks=[pytest.mark.peer(*needed)] if needed else [])


@pytest.mark.parametrize("page", [with_its_peers(page) for page in PAGES if code_of(page)])
def test_the_code_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(code_of(page))
    arguments = ["-m", "pytest", "page.py"] if "def test_" in code_of(page) else ["-c", RUNNER]
    result = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stdout + result.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
