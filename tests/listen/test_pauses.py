import asyncio
from collections import namedtuple
from contextlib import AsyncExitStack

import ml_dtypes
import numpy as np
import pytest

import dbgstream
from dbgstream import Client, Listener, Publisher, Rule
from tests.support import eventually, random_bits, soon

NUMPY_2 = np.__version__ >= "2"
DEEP = (1,) * (33 if NUMPY_2 else 32)


@pytest.fixture
async def pub(listener):
    async with Publisher(listener.url, run="r", rank=2) as publisher:
        await publisher.ready()
        yield publisher


async def reach(pub, pauses, value, name="x"):
    tapping = asyncio.create_task(pub.tap(name, value))
    return tapping, await soon(anext(pauses))


async def test_a_pause_edits_the_value_and_leaves_the_original(control, pub):
    value = np.array([1, np.nan], "f")
    async with control.breakpoints("dense/*", when="nan") as pauses:
        assert await soon(pub.tap("dense/out", 1.0)) == 1.0
        tapping, pause = await reach(pub, pauses, value, "dense/out")
        (held,) = (await control.status()).pauses
        assert (held.id, held.run, held.rank, held.name) == (pause.id, "r", 2, "dense/out")
        assert (pause.event.run, pause.event.rank, pause.editable) == ("r", 2, True)
        await pause.resume(value=np.nan_to_num(pause.event.value))
        edited = await soon(tapping)
        assert pause.ended and not (await control.status()).pauses
    assert edited.tolist() == [1, 0] and edited.dtype == "f" and edited.flags.writeable
    assert np.isnan(value[1])
    assert not (await control.status()).rules and not pub.is_open("dense/out")


@pytest.mark.parametrize(
    ("value", "edit"),
    [
        (1.5, 2.5),
        ("text", "new"),
        (np.float32(1), np.float32(0)),
        (np.zeros(2, ml_dtypes.bfloat16), np.ones(2, ml_dtypes.bfloat16)),
        (np.array([b"a"], object), np.array([b"longer"], object)),
        (np.array(["a", "b"]), np.array(["a", "longer é"])),
        (np.array([b"a"]), np.array([b"longer"])),
        (np.array(["a"], "T" if NUMPY_2 else "U"), ["é"]),
        (np.array(["a", b"b"], object), np.array(["c", b"d"], object)),
        ([["a"]], [["é"]]),
        (np.full(DEEP, b"a", object), np.full(DEEP, b"b", object)),
        (np.zeros(2, "u8"), [2**64 - 1, 1]),
        (np.zeros(3_000_000, "i4"), random_bits("int32", (3_000_000,))),
    ],
    ids="float str scalar bfloat16 strings U S T mixed list rank-33 uint64 12MB".split(),  # noqa: SIM905
)
async def test_an_edit_comes_back_as_the_type_that_was_tapped(control, pub, value, edit):
    async with control.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, value)
        await pause.resume(value=edit)
        result = await soon(tapping)
    assert type(result) is type(value) and np.array_equal(result, edit)
    assert np.asarray(result).dtype.kind == np.asarray(value).dtype.kind


async def test_a_wrong_shape_or_dtype_raises_and_keeps_the_pause(control, pub):
    async with control.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, np.zeros(2, "i4"))
        for edit, cause in [
            (np.zeros(3, "i4"), "shape"),
            (np.zeros(2), "dtype"),
            ([0.5, 1], "dtype"),
        ]:
            with pytest.raises(dbgstream.InvalidArgument, match=cause):
                await pause.resume(value=edit)
        assert len((await control.status()).pauses) == 1 and not tapping.done()
        await pause.resume(value=[3, 4])
        assert (await soon(tapping)).tolist() == [3, 4]


async def test_the_first_resume_wins(control, listener, pub):
    async with listener.breakpoints("x") as mine, control.breakpoints("*") as theirs:
        tapping, first = await reach(pub, mine, 0)
        second = await soon(anext(theirs))
        await first.resume(value=1)
        for pause in (second, first):
            with pytest.raises(dbgstream.PauseEnded):
                await pause.resume(value=2)
        assert await soon(tapping) == 1
        await soon(second.wait_ended())


async def test_a_pause_ends_when_its_last_owner_leaves(control, pub):
    async with control.breakpoints("x") as outer:
        async with control.breakpoints("*") as inner:
            tapping, _ = await reach(pub, inner, 7)
        assert len((await control.status()).pauses) == 1
        pause = await soon(anext(outer))
    assert await soon(tapping) == 7 and pause.ended


async def test_a_pause_ends_when_its_client_vanishes(listener, pub):
    async with AsyncExitStack() as stack:
        async with Client(listener.url, token=listener.token) as client:
            pauses = await stack.enter_async_context(client.breakpoints("x"))
            tapping, _ = await reach(pub, pauses, 7)
        assert await soon(tapping) == 7


async def test_a_pause_ends_when_the_listener_closes_and_a_last_edit_still_lands():
    async with AsyncExitStack() as stack:
        async with Listener(0) as listener:
            pub = await stack.enter_async_context(Publisher(listener.url, close_timeout=0))
            pauses = await stack.enter_async_context(listener.breakpoints("x"))
            left, _ = await reach(pub, pauses, 1)
            edited, pause = await reach(pub, pauses, np.zeros(2_000_000))
            await pause.resume(value=np.ones(2_000_000))
        assert await soon(left) == 1 and (await soon(edited)).all()
        assert [pause async for pause in pauses] == []


@pytest.mark.parametrize("impatient", ["job", "listener"])
async def test_a_pause_ends_at_either_break_timeout(impatient, protocol):
    limit = {who: 0.2 if who == impatient else 300 for who in ("job", "listener")}
    async with Listener(0, break_timeout=limit["listener"]) as listener:
        async with listener.breakpoints("x") as pauses:
            async with Publisher(
                listener.url, break_timeout=limit["job"], protocol=protocol
            ) as pub:
                await pub.ready()
                tapping, pause = await reach(pub, pauses, 7)
                assert await soon(tapping) == 7
                await soon(pause.wait_ended())
                with pytest.raises(dbgstream.PauseEnded):
                    await pause.resume()


async def test_cancelling_the_tap_ends_the_pause(control, pub):
    async with control.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, 7)
        tapping.cancel()
        await soon(pause.wait_ended())
        tapping, pause = await reach(pub, pauses, 8)
        await pause.resume()
        assert await soon(tapping) == 8


async def test_step_pauses_at_the_next_tensor_only(control, pub):
    async def job():
        return [await pub.tap(name, 0) for name in ("next", "x", "next", "last", "free")]

    async with control.breakpoints("x") as pauses:
        running = asyncio.create_task(job())
        for number, name in enumerate(["x", "next", "last"], 1):
            pause = await soon(anext(pauses))
            assert pause.event.name == name
            await (pause.resume if name == "last" else pause.step)(number)
        assert await soon(running) == [0, 1, 2, 3, 0]


async def test_a_step_whose_owner_has_left_holds_nothing(control, pub):
    async with control.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, 0)
        await pause.step()
        await soon(tapping)
    assert await soon(pub.tap("next", 1)) == 1
    assert not pub.is_open("next")


async def test_a_pause_of_a_plain_rule_can_be_taken_over_or_unwatched(control, pub):
    async def is_paused():
        return (await control.status()).pauses

    rule = await control.watch("x", mode="break")
    tapping = asyncio.create_task(pub.tap("x", 1))
    await eventually(is_paused)
    async with control.breakpoints("x", when="nan") as pauses:
        await (await soon(anext(pauses))).resume(value=2)
    assert await soon(tapping) == 2
    tapping = asyncio.create_task(pub.tap("x", 3))
    await eventually(is_paused)
    await control.unwatch(rule.id)
    assert await soon(tapping) == 3


async def test_pauses_go_in_url_order_each_seeing_the_previous_edit(listener):
    async with Listener(0) as other, Publisher([other.url, listener.url]) as pub:
        async with listener.breakpoints("x") as second, other.breakpoints("x") as first:
            tapping, pause = await reach(pub, first, 1)
            assert not (await listener.status()).pauses
            await pause.resume(value=2)
            pause = await soon(anext(second))
            await pause.resume(value=pause.event.value * 10)
            assert await soon(tapping) == 20


async def test_rules_and_pauses_do_not_wait_behind_data(control, listener):
    async with Publisher(listener.url, max_bytes=1 << 20, shared_memory=False) as pub:
        async with listener.subscribe(max_bytes=1, on_full="wait"):
            await pub.publish("stalls the listener", 0)
            await pub.flush()
            await pub.publish("bulk", np.zeros(40 << 20, "u1"))
            async with control.breakpoints("x") as pauses:
                assert pauses.rule.unconfirmed == ()
                tapping, pause = await reach(pub, pauses, 1)
                await pause.resume(value=2)
                assert await soon(tapping) == 2
            assert pub.counters().queued_bytes > 40 << 20


async def test_a_tfdbg_job_cannot_be_edited_or_stepped(control, listener):
    async with control.breakpoints("x") as pauses, Publisher(listener.url, protocol="tfdbg") as pub:
        await pub.ready()
        tapping, pause = await reach(pub, pauses, 1)
        for refused in (lambda: pause.resume(value=2), pause.step):
            with pytest.raises(dbgstream.Unsupported, match="tfdbg"):
                await refused()
        await pause.resume()
        assert await soon(tapping) == 1


async def test_the_recording_keeps_the_original_and_notes_the_edit(tmp_path):
    async with Listener(0, record=tmp_path, rules=[Rule("*")]) as listener:
        async with listener.breakpoints("x") as pauses, Publisher(listener.url) as pub:
            await pub.ready()
            tapping, pause = await reach(pub, pauses, 1)
            await pause.resume(value=2)
            await soon(tapping)
        assert [event.value async for event in listener.events()] == [1]
        assert [note.data["name"] for note in await listener.notes("edit")] == ["x"]


@pytest.mark.parametrize(("dtype", "number"), [("float16", 1e10), ("float8_e4m3fn", 1000.0)])
async def test_a_number_that_would_overflow_is_refused(control, pub, dtype, number):
    async with control.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, np.zeros(2, dtype))
        with pytest.raises(dbgstream.InvalidArgument, match=f"{dtype} cannot hold {number}"):
            await pause.resume(value=[number, 1])
        await pause.resume(value=[17.001, 1])
        assert (await soon(tapping)).tolist() == np.array([17.001, 1], dtype).tolist()


async def test_a_later_urls_condition_is_about_the_edited_value(listener):
    async with Listener(0) as other, Publisher([other.url, listener.url]) as pub:
        async with listener.breakpoints("x", when="nan") as second, other.breakpoints("x") as first:
            tapping, pause = await reach(pub, first, 1.0)
            await pause.resume(value=np.nan)
            await (await soon(anext(second))).resume(value=3.0)
            assert await soon(tapping) == 3


async def test_an_edit_that_comes_too_late_says_so(listener, pub):
    async with listener.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, 1.0)
        tapping.cancel()  # the listener has not heard of it yet
        with pytest.raises(dbgstream.PauseEnded, match="did not get the edit"):
            await pause.resume(value=2.0)


async def test_a_condition_that_cannot_be_tested_is_shown_once(listener, pub, caplog):
    async with listener.breakpoints("*", when="nan"):
        for _ in range(3):
            await soon(pub.tap("pair", {"a": np.nan}))
        await pub.flush()
    ((notice,),) = [job.notices for job in (await listener.status()).jobs]
    assert "no condition can fire on slot 0 of 'pair'" in notice and "dict" in notice
    assert caplog.text.count("no condition can fire") == 1


async def test_an_edit_keeps_a_mask_and_the_types_in_a_list(listener, pub):
    async def negated(value):
        tapping, pause = await reach(pub, pauses, value)
        await pause.resume(value=-pause.event.value)
        return await soon(tapping)

    async with listener.breakpoints("x") as pauses:
        assert (await negated(np.ma.masked_equal([1, -9999, 3], -9999))).mean() == -2
        first, second = await negated([np.float32([1, 2]), (3.0, np.float16(4))])
        assert (first.dtype, first.tolist(), second) == (np.float32, [-1, -2], (-3, -4))
        assert list(map(type, second)) == [float, np.float16]


async def test_python_numbers_keep_their_types_through_an_edit(listener, pub):
    state = namedtuple("State", "step rate done scale")(3, 0.5, False, 1)
    async with listener.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, state)
        await pause.resume(value=[3, 0.25, 0, 1.5])
        assert repr(await soon(tapping)) == "State(step=3, rate=0.25, done=False, scale=1.5)"


async def test_masked_text_and_the_masked_constant_can_be_edited(listener, pub):
    async with listener.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, np.ma.array(["a", "b"], mask=[0, 1]))
        await pause.resume(value=["longer", "c"])
        assert (await soon(tapping)).tolist() == ["longer", None]
        tapping, pause = await reach(pub, pauses, np.ma.masked)
        await pause.resume(value=3)
        assert await soon(tapping) == 3


@pytest.mark.parametrize(
    ("second", "edit", "reason"),
    [
        (np.int64([1]), np.nan, "int64 cannot hold nan"),
        (np.uint8([1]), 300, "uint8 cannot hold 300"),
        (np.float16([1]), 1e6, "float16 cannot hold 1000000"),
        (None, 5, "changed its shape during the pause"),
    ],
)
async def test_an_edit_that_an_item_cannot_hold_is_declined(listener, pub, second, edit, reason):
    items = [np.ones(1), np.ones(1) if second is None else second]
    async with listener.breakpoints("x") as pauses:
        publishing = asyncio.create_task(pub.publish("x", items))
        pause = await soon(anext(pauses))
        if second is None:
            items.append(np.ones(1))
        with pytest.raises(dbgstream.PauseEnded, match=f"was not applied: .*{reason}"):
            await pause.resume(value=[[2], [edit]])
        assert await soon(publishing) is items and items[0] == 1
    await pub.flush()
    ((notice,),) = [job.notices for job in (await listener.status()).jobs]
    assert "an edit of 'x' was not applied" in notice and reason in notice


@pytest.mark.parametrize(
    "items",
    [
        [0.5, 2**60 + 1],
        [[2**63 + 1], [-1]],
        (np.float32([1]), np.array([2**60 + 1])),
        (np.ones(1, ml_dtypes.float8_e4m3fn), np.int8([101])),
    ],
)
async def test_items_that_their_shared_dtype_would_round_do_not_travel(listener, pub, items):
    async with listener.breakpoints("x") as pauses:
        tapping, pause = await reach(pub, pauses, items)
        assert pause.event.value is None and "rounds some" in pause.event.missing
        await pause.resume()
        assert await soon(tapping) is items
