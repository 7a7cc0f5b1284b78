"""Nothing that a job can say may block its queue or break a listener for others."""

import numpy as np
import pytest

from dbgstream import Client, Error, Listener, Name, Publisher, Rule
from tests.faults.accounting import DEADLINE, numbered, take


def nested(depth):
    data = {}
    for _ in range(depth):
        data = {"a": data}
    return data


class Unconvertible:
    def __array__(self, *arguments, **options):
        raise ValueError("half a character: \udc80")


async def deep_notes(publisher):
    for depth in (31, 32, *range(800, 1000, 3)):
        publisher.note("deep", nested(depth))


async def a_notice_with_half_a_character(publisher):
    publisher.note("notice", {"text": "\udc80"})


async def a_reason_with_half_a_character(publisher):
    await publisher.tap("odd", Unconvertible())


async def an_empty_tensor_with_a_huge_shape(publisher):
    await publisher.tap("odd", np.empty((0, 1 << 60), np.uint8))


async def a_name_with_too_many_inputs(publisher):
    with pytest.raises(Error):
        publisher.declare([Name("odd", inputs=("i" * 4000,) * 17_000)])


async def the_extremes_of_numbers(publisher):
    most = (1 << 62) - 1
    await publisher.tap("odd", 1, (1 << 31) - 1, iteration=most, step=most, wall_time=-1e300)
    publisher.note("gap", {"dropped": 1 << 70}, step=most)


@pytest.mark.parametrize(
    "say",
    [
        deep_notes,
        a_notice_with_half_a_character,
        a_reason_with_half_a_character,
        an_empty_tensor_with_a_huge_shape,
        a_name_with_too_many_inputs,
        the_extremes_of_numbers,
    ],
)
async def test_the_stream_goes_on_after(say, tmp_path):
    async with (
        Listener(0, record=tmp_path, rules=[Rule("*", "values")]) as listener,
        Client(listener.url, token=listener.token) as client,
        client.subscribe() as events,
        Publisher(listener.url, close_timeout=0) as publisher,
    ):
        await publisher.ready()
        await say(publisher)
        await publisher.publish("next", numbered(0))
        await publisher.flush(timeout=DEADLINE)
        sent = publisher.counters().sent
        assert (await take(events, sent))[-1].name == "next"
        assert (await client.status()).jobs[0].received == sent
        assert len([event async for event in client.events()]) == sent
        assert "next" in [name.name for name in await client.names()]
        assert await client.notes() == await listener.notes()
