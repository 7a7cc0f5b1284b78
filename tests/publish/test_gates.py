import asyncio

import numpy as np
import pytest

from dbgstream import Listener, Name, Publisher, Rule
from tests.support import Counted, names_so_far, soon, take


async def test_three_rounds_on_one_key(listener, events, protocol):
    async with Publisher(listener.url, protocol=protocol) as pub:
        await pub.publish("x", 0)
        rule = await listener.watch("x", mode="values")
        await pub.flush()
        await pub.publish("x", 1, gated=True)
        await pub.flush()
        await listener.unwatch(rule)
        await pub.flush()
        await pub.publish("x", 2, gated=True)
        assert [event.value for event in await take(events, 2)] == [0, 1]
        assert await names_so_far(pub, events) == []


async def test_three_rounds_on_one_key_with_a_breakpoint(listener, events, protocol):
    async with Publisher(listener.url, protocol=protocol) as pub:
        await pub.publish("x", 0)
        await pub.flush()
        async with listener.breakpoints("x") as pauses:
            await pub.flush()
            publishing = asyncio.create_task(pub.publish("x", 1, gated=True))
            pause = await soon(anext(pauses))
            assert [event.value for event in await take(events, 2)] == [0, 1]
            assert not publishing.done()
            await pause.resume()
            await soon(publishing)
        await pub.flush()
        await soon(pub.publish("x", 2, gated=True))
        assert await names_so_far(pub, events) == []


async def test_a_gate_is_open_only_for_its_name_slot_op_and_url(listener, protocol):
    rules = [Rule("x", "values", slot=1, op="DebugNanCount")]
    async with Listener(0, rules=rules) as watching:
        async with Publisher([listener.url, watching.url], protocol=protocol) as pub:
            await pub.ready()
            assert pub.is_open("x", slot=1, op="DebugNanCount")
            assert pub.is_open("x", slot=1, op="DebugNanCount", url=watching.url)
            assert not pub.is_open("x", slot=1, op="DebugNanCount", url=listener.url)
            assert not pub.is_open("x", slot=1, op="DebugNanCount", url="grpc://127.0.0.1:1")
            assert not pub.is_open("x", slot=0, op="DebugNanCount")
            assert not pub.is_open("x", slot=1)
            assert not pub.is_open("y", slot=1, op="DebugNanCount")


async def test_with_no_urls_every_gate_is_closed():
    async with Publisher([]) as pub:
        await pub.ready()
        assert not pub.is_open("x")
        assert await pub.publish("x", 1) == 1
        await pub.flush()


async def test_a_tensor_is_copied_only_if_it_goes_somewhere(listener, tmp_path, protocol):
    async def copies(**options):
        tensor = Counted()
        assert await pub.tap("x", tensor, **options) is tensor
        return tensor.copies

    async with Listener(0, rules=[Rule("x", "values")]) as watching:
        urls = [listener.url, watching.url, tmp_path.as_uri()]
        async with Publisher(urls, protocol=protocol) as pub:
            await pub.ready()
            assert pub.is_open("anything", url=urls[2])
            assert await copies(urls=urls[:1]) == 0
            assert await copies(urls=urls[:1], gated=False) == 1
            assert await copies(urls=urls[1:2]) == 1
            assert await copies(urls=urls[2:]) == 1
            assert await copies() == 1


@pytest.mark.parametrize(
    ("when", "fires_on"),
    [
        ("nan", ["nan"]),
        ("nonfinite", ["nan", "inf"]),
        ("absmax > 1e4", ["large", "inf"]),
        ("min < -1", ["large"]),
        ("std < 0.1", ["nan"]),
    ],
)
async def test_a_condition_picks_tensors(listener, events, protocol, when, fires_on):
    tensors = {"fine": [0, 1], "large": [-1e5, 0], "nan": [np.nan, 1], "inf": [np.inf, 0]}
    await listener.watch("*", mode="values", when=when)
    async with Publisher(listener.url, protocol=protocol) as pub:
        pub.declare(map(Name, tensors))
        await pub.flush()
        for name, values in tensors.items():
            await pub.tap(name, np.array(values, "f"))
        assert await names_so_far(pub, events) == fires_on
    if protocol == "native":  # healthy tensors never left the job
        assert pub.counters().sent == len(fires_on) + 1


async def test_a_tap_sends_one_event_in_the_strongest_mode_that_fires(listener, events, protocol):
    await listener.watch("x")
    await listener.watch("*", mode="values", when="nan")
    async with Publisher(listener.url, protocol=protocol) as pub:
        pub.declare([Name("x")])
        await pub.flush()
        await pub.tap("x", np.array([1.0, 3.0]))
        await pub.tap("x", np.array([1.0, np.nan]))
        healthy, bad = await take(events, 2)
        assert await names_so_far(pub, events) == []
    assert (healthy.value, healthy.missing, healthy.shape) == (None, "stats only", (2,))
    assert (healthy.stats.mean, healthy.stats.std, healthy.dtype) == (2, 1, "float64")
    assert (bad.missing, bad.stats.nan, bad.value[0]) == (None, 1, 1)


async def test_every_picks_steps_and_is_open_agrees(listener, events):
    await listener.watch("x", every=3)
    async with Publisher(listener.url) as pub:
        await pub.ready()
        answers = {}
        for step in range(7):
            assert answers.setdefault(pub.gate_epoch, pub.is_open("x")) == (step % 3 == 0)
            await pub.tap("x", 1.0)
            pub.step()
        pub.step(300)
        await pub.tap("x", 1.0)
        await pub.tap("x", 1.0, step=12)
        assert [event.step for event in await take(events, 5)] == [0, 3, 6, 300, 12]
        assert await names_so_far(pub, events) == []


async def test_rules_select_runs_and_ranks(listener):
    await listener.watch("x", run="a", rank=1)
    for run, rank in [("a", 0), ("a", 1), ("b", 1)]:
        async with Publisher(listener.url, run=run, rank=rank) as pub:
            await pub.ready()
            assert pub.is_open("x") == ((run, rank) == ("a", 1))


async def test_a_rule_applies_to_the_very_next_tap_of_a_name_long_closed(control, listener, events):
    async with Publisher(listener.url) as pub:
        await pub.ready()
        for _ in range(3):
            for _ in range(5):
                await pub.tap("x", np.ones(2))
            rule = await control.watch("x", mode="values")
            assert rule.unconfirmed == ()
            await pub.tap("x", np.ones(2))
            await pub.tap("x", np.ones(2))
            await control.unwatch(rule)
            await pub.tap("x", np.ones(2))
            assert await names_so_far(pub, events) == ["x", "x"]
