"""`dbg_tensors` in a test of concurrent handlers."""

import asyncio

import numpy as np
import pytest


async def handle(pub, id, number):
    with pub.request(id):
        await asyncio.sleep(0)
        await pub.tap("logits", np.full(2, number))


async def test_each_handler_can_be_asserted_on(dbg_publisher, dbg_tensors):
    numbers = {"a": 1.0, "b": np.nan, 7: 3.0}
    await asyncio.gather(*(handle(dbg_publisher, *each) for each in numbers.items()))
    assert dbg_tensors.requests == ["a", "b", "7"]
    assert dbg_tensors.request("a")["logits"][0] == 1
    assert (await dbg_tensors.wait("logits", request=7)).value[0] == 3
    assert [event.request for event in dbg_tensors.events(request="b")] == ["b"]
    dbg_tensors.request(7).assert_finite()
    dbg_tensors.assert_no_nan(request="a")
    with pytest.raises(AssertionError, match="step 2 of the request 'b': 2 NaN"):
        dbg_tensors.request("b").assert_no_nan()
    with pytest.raises(AssertionError, match=r"from the request 'c'\n.*'a', 'b', '7'"):
        dbg_tensors.request("c").assert_no_nan()
    with pytest.raises(AssertionError, match="request='c'"):
        dbg_tensors.assert_no_nan(request="c")


def test_a_snapshot_does_not_depend_on_the_order_of_requests(pytester, monkeypatch):
    pytester.makepyfile("""
        import os

        def test_it(dbg_sync_publisher, dbg_tensors):
            for id, number in zip(*os.environ["SERVED"].split()):
                with dbg_sync_publisher.request(id):
                    dbg_sync_publisher.tap("x", int(number))
            dbg_tensors.assert_snapshot()
    """)
    for served, flags, code in [
        ("ab 12", ["--dbgstream-update"], 0),
        ("ba 21", [], 0),
        ("ba 12", [], 1),
    ]:
        monkeypatch.setenv("SERVED", served)
        assert pytester.runpytest_inprocess("-p", "no:asyncio", *flags).ret == code
