import asyncio
import logging

import numpy as np
import pytest

import dbgstream
from dbgstream import Listener, Publisher, Rule
from tests.support import ML_DTYPES, NUMPY_DTYPES, names_so_far, random_bits, soon, take


@pytest.fixture(params=["ring", "socket", "tfdbg"])
async def echo(request, listener, events):
    """Publishes a value, and returns its event."""
    protocol = "tfdbg" if request.param == "tfdbg" else "native"
    async with Publisher(
        listener.url, protocol=protocol, shared_memory=request.param == "ring"
    ) as pub:

        async def send(value, name="x", **options):
            await pub.publish(name, value, **options)
            return await soon(anext(events))

        yield send


async def test_every_dtype_arrives_bit_for_bit(echo):
    for dtype in NUMPY_DTYPES + ML_DTYPES:
        for shape in [(), (0,), (3, 0, 2), (2, 3), (2, 3), (300, 200)]:
            value = random_bits(dtype, shape)
            event = await echo(value)
            assert (event.dtype, event.shape, event.value.dtype) == (dtype, shape, value.dtype)
            assert event.value.tobytes() == value.tobytes()
            assert event.value.flags.aligned and not event.value.flags.writeable
            assert event.stats.count == value.size


async def test_any_layout_arrives_as_its_values(echo):
    grid = np.arange(240_000, dtype="f").reshape(400, 600)
    views = [grid.T, grid[::2, ::-3], grid.astype(">f4"), np.broadcast_to(grid[0], (50, 600))]
    for view in [*views, *(view[:2, :3] for view in views for _ in range(2))]:
        event = await echo(view)
        assert event.value.dtype == np.float32 and np.array_equal(event.value, view)


async def test_python_values_and_strings(echo):
    for value, dtype in [(True, "bool"), (3, "int64"), (-0.5, "float64"), ([[1j]], "complex128")]:
        event = await echo(value)
        assert (event.dtype, event.value.tolist()) == (dtype, value)
    items = [[b"", b"\xff\x00"], ["é".encode(), b"a\x00\x00"]]
    assert (await echo(np.array(items, object))).value.tolist() == items
    assert (await echo(["é", "b"])).value.tolist() == ["é".encode(), b"b"]
    event = await echo(b"")
    assert (event.dtype, event.shape, event.value[()]) == ("string", (), b"")
    assert (await echo(np.zeros((0, 2), "U3"))).value.shape == (0, 2)


async def test_a_name_is_any_text(echo):
    for name in ["a:1:b", "é/日本語 \n\x00[*]", "../..", "n" * 4000]:
        assert (await echo(1, name)).name == name


async def test_step_iteration_and_time_arrive(echo):
    event = await echo(1, iteration=np.int64(0), wall_time=1234.5, step=9)
    assert (event.step, event.iteration, event.wall_time) == (9, 0, 1234.5)
    later = await echo(1)
    assert (later.step, later.iteration) == (0, None) and later.seq > event.seq


async def test_a_tensor_larger_than_the_queue_goes_through(listener, events, protocol):
    value = random_bits("float32", (5_000_001,))
    async with Publisher(listener.url, max_bytes=1000, protocol=protocol) as pub:
        await pub.publish("x", value)
        await pub.publish("x", np.array([b"s" * 3_000_000] * 3, object))
    numbers, strings = await take(events, 2)
    assert numbers.value.tobytes() == value.tobytes()
    assert strings.value.tolist() == [b"s" * 3_000_000] * 3


async def test_native_carries_a_string_that_tfdbg_cannot(listener, events):
    async with Publisher(listener.url) as pub:
        await pub.publish("x", [b"A", b"B" * 5000 * 1024])
    assert (await anext(events)).value.tolist() == [b"A", b"B" * 5000 * 1024]


async def test_values_are_copied_before_the_call_returns(listener, events, protocol):
    async with Publisher(listener.url, protocol=protocol) as pub:
        for size in (4, 100_000):
            value = np.zeros(size)
            for _ in range(5):
                await pub.publish("x", value)
                value += 1
    assert [event.value.max() for event in await take(events, 10)] == [0, 1, 2, 3, 4] * 2


async def test_one_name_may_change_dtype_shape_and_device(listener, events):
    values = [np.ones(4, "f"), np.ones(4, "i4"), np.ones((2, 2), "i4"), np.ones((2, 2), ">i4")]
    sent = [(value, device) for value in values for device in ("a", "a", "b")]
    async with Publisher(listener.url) as pub:
        for value, device in sent:
            await pub.publish("x", value, device=device)
    for event, (value, device) in zip(await take(events, len(sent)), sent, strict=True):
        assert (event.dtype, event.device) == (value.dtype.name, device)
        assert np.array_equal(event.value, value)


BAD_VALUES = [np.zeros(2, "M8[s]"), np.zeros(2, "i4,i4"), {"a": 1}, [[1], [1, 2]], None, 1 << 70]


async def test_publish_refuses_a_bad_value_and_loses_nothing(listener, events, protocol):
    async with Publisher(listener.url, protocol=protocol) as pub:
        await pub.publish("before", 1)
        for value in BAD_VALUES:
            with pytest.raises(dbgstream.Unsupported, match=r"unsupported dtype|not a tensor"):
                await pub.publish("x", value)
        for options in [{"slot": -1}, {"op": 1}, {"iteration": 0.5}, {"wall_time": np.nan}]:
            with pytest.raises(dbgstream.InvalidArgument, match=next(iter(options))):
                await pub.publish("x", 1, **options)
        assert await names_so_far(pub, events) == ["before"]
    assert pub.counters() == dbgstream.Counters(2, 0, 0)


async def test_a_tap_reports_a_bad_value_and_never_raises(listener, events, caplog):
    await listener.watch("*", mode="values")
    async with Publisher(listener.url) as pub:
        await pub.ready()
        for value in BAD_VALUES:
            assert await pub.tap("x", value) is value
        for event in await take(events, len(BAD_VALUES)):
            assert event.value is None and event.missing.startswith("unsupported: ")
        with caplog.at_level(logging.WARNING):
            for name in [None, ["a"], "\ud800", "n" * 5000] * 2:
                assert await pub.tap(name, 1) == 1
                assert not pub.is_open(name)
        assert caplog.text.count("dropped a tap") == 4
        assert await names_so_far(pub, events) == []
    assert pub.counters().dropped == 8


async def test_a_full_queue_drops_taps_and_the_recording_shows_the_gap(tmp_path):
    async with Listener(0, record=tmp_path, rules=[Rule("*", "values")]) as listener:
        async with Publisher(listener.url, max_bytes=100_000) as pub:
            await pub.ready()
            async with listener.subscribe(max_bytes=1, on_full="wait"):
                await pub.publish("stalls the listener", 0)
                await pub.flush()
                for number in range(100):
                    await pub.tap("x", np.full(1000, number))
                    assert pub.counters().queued_bytes < 110_000
            await pub.flush()
            await pub.tap("x", np.full(1000, 100))
        kept = [int(event.value[0]) async for event in listener.events("x")]
        dropped = pub.counters().dropped
        assert dropped > 50 and len(kept) + dropped == 101
        assert kept == [*range(len(kept) - 1), 100]
        assert sum(note.data["dropped"] for note in await listener.notes("gap")) == dropped
        assert (await listener.status()).jobs[0].dropped == dropped


@pytest.mark.parametrize("method", ["tap", "publish"])
async def test_waiting_for_room_loses_nothing(listener, method):
    async def job():
        for number in range(200):
            await getattr(pub, method)("x", np.full(1000, number))

    options = {"on_full": "wait" if method == "tap" else "drop", "max_bytes": 20_000}
    async with listener.subscribe(mode="values", max_bytes=1, on_full="wait") as events:
        async with Publisher(listener.url, **options) as pub:
            await pub.ready()
            running = asyncio.create_task(job())
            assert [event.value[0] for event in await take(events, 200)] == list(range(200))
            await running
    assert pub.counters() == dbgstream.Counters(200, 0, 0)
