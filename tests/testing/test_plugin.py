"""The plugin as a project meets it: installed, in a pytest of its own."""

import subprocess
import sys

import pytest

PROGRAM = """
import numpy as np, pytest, dbgstream

async def model(x, dbg):
    return (await dbg.tap("hidden", np.tanh(x))).sum()
"""


@pytest.fixture
def run(pytester):
    # pytest-asyncio warns of its own default.
    pytester.makeini("[pytest]\nfilterwarnings =\n  error\n  ignore:The configuration option")

    def run(source, *arguments):
        pytester.makepyfile(test_program=PROGRAM + source)
        return pytester.runpytest_subprocess("-p", "no:hypothesispytest", *arguments, timeout=120)

    return run


@pytest.mark.parametrize(("mode", "mark"), [("strict", "@pytest.mark.asyncio"), ("auto", "")])
def test_both_modes_and_plain_tests(run, mode, mark):
    source = f"""
{mark}
async def test_three_lines(dbg_publisher, dbg_tensors):
    await model(np.zeros(3), dbg_publisher)
    assert dbg_tensors["hidden"].tolist() == [0, 0, 0]

@pytest.mark.asyncio(loop_scope="module")
async def test_on_a_shared_loop(dbg_tensors, dbg_publisher):
    assert isinstance(dbg_publisher, dbgstream.Publisher) and not list(dbg_tensors)
    await model(np.ones(1), dbg_publisher)
    assert list(dbg_tensors) == ["hidden"]

{mark}
async def test_blocking_code_in_an_async_test(dbg_sync_publisher, dbg_tensors):
    dbg_sync_publisher.tap("x", 1.0)
    assert dbg_tensors["x"] == 1

def test_plain(dbg_tensors, dbg_sync_publisher):
    dbg_sync_publisher.tap("x", np.nan)
    dbg_tensors.assert_no_nan()

def test_plain_with_the_async_publisher(dbg_publisher):
    pass

@pytest.mark.dbgstream("x")
def test_misspelt_marker(dbg_tensors):
    pass
"""
    result = run(source, f"--asyncio-mode={mode}", "--strict-markers")
    result.assert_outcomes(passed=3, failed=1, errors=2)
    result.stdout.fnmatch_lines(
        [
            "*add @pytest.mark.asyncio, or use dbg_sync_publisher",
            "*takes only watch= and timeout=",
            ">*dbg_tensors.assert_no_nan()",
            "E*'x' at step 0: 1 NaN*",
        ]
    )
    result.stdout.no_fnmatch_line("*_tensors.py*")


def test_a_project_with_one_loop_for_all_tests(run):
    source = """
async def test_it(dbg_publisher, dbg_tensors):
    await model(np.ones(1), dbg_publisher)
    dbg_tensors.assert_finite()
"""
    options = [f"-oasyncio_default_{kind}_loop_scope=session" for kind in ("test", "fixture")]
    run(source, "--asyncio-mode=auto", *options).assert_outcomes(passed=1)


def test_snapshots_under_xdist_and_without_pytest_asyncio(run, pytester, monkeypatch):
    source = """
import os

@pytest.mark.parametrize("label", ["a/b", "a:b", "A", "a"])
def test_it(dbg_sync_publisher, dbg_tensors, label):
    scale = float(os.environ["SCALE"]) if label == "A" else 1.0
    dbg_sync_publisher.tap(label, np.arange(3.0) * scale)
    assert list(dbg_tensors) == [label]
    dbg_tensors.assert_snapshot()
"""
    plain = "-p", "no:asyncio"
    monkeypatch.setenv("SCALE", "1")
    written = run(source, *plain, "-n2", "--dbgstream-update")
    written.assert_outcomes(passed=4)
    written.stdout.fnmatch_lines(["*tensor snapshots written*", "*test_it[[]a[]].npz"])
    files = list((pytester.path / "__tensors__" / "test_program").iterdir())
    assert len({path.name.lower() for path in files}) == 4
    monkeypatch.setenv("SCALE", "2")
    changed = run(source, *plain)
    changed.assert_outcomes(passed=3, failed=1)
    changed.stdout.fnmatch_lines(
        ["E*'A' at step 0: 2 of 3 elements differ*", "*--dbgstream-update*"]
    )


def test_it_is_inert_unless_used(pytester):
    pytester.makepyfile(
        """
        import os, sys, threading

        def test_it(request):
            assert request.config.pluginmanager.has_plugin("dbgstream")
            assert not [name for name in sys.modules if name.startswith("dbgstream._")]
            assert not {"numpy", "grpclib", "ml_dtypes"} & sys.modules.keys()
            assert not [name for name in request.fixturenames if "dbg" in name]
            assert threading.active_count() == 1 and "DBGSTREAM_URL" not in os.environ
        """
    )
    pytester.runpytest_subprocess("-p", "no:hypothesispytest").assert_outcomes(passed=1)


def test_a_failed_match_is_explained(run):
    source = """
from dbgstream.graph import Graph
from dbgstream.testing import NodeWith, Op

def test_it():
    assert Graph().placeholder("x", "int32").node == NodeWith(Op("Add"))
"""
    result = run(source)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["E*Placeholder*"])


def test_the_package_needs_no_pytest():
    program = """
import sys
sys.modules["pytest"] = sys.modules["pytest_asyncio"] = None
from dbgstream.testing import *
with BackgroundListener() as listener:
    assert listener.status().rules[0].mode == "values"
"""
    subprocess.run([sys.executable, "-W", "error", "-c", program], check=True, timeout=60)
