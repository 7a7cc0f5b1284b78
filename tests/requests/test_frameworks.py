"""Attached PyTorch models and JAX taps, in requests that overlap."""

import asyncio
import threading

import numpy as np
import pytest

import dbgstream
from tests.support import soon


def in_request(pub, id, function, *arguments):
    with pub.request(id):
        return asyncio.ensure_future(asyncio.to_thread(function, *arguments))


async def recorded(pub, listener):
    await asyncio.to_thread(pub.flush)
    return [event async for event in listener.events()]


@pytest.mark.peer("torch")
async def test_an_attached_model_is_watched_and_paused_in_one_request(blocking, listener):
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.Linear(2, 2)

        def forward(self, x, meeting):
            for _ in range(3):
                meeting.wait(20)
                x = self.cell(x)
            return x

    model, x = Model().requires_grad_(False), torch.ones(2)
    expected = model(x, threading.Barrier(1))
    attachment = await asyncio.to_thread(dbgstream.torch.attach, model, blocking)
    await listener.watch("cell", request="a*")
    await listener.watch("cell.bias", request="a*")
    meeting, ids = threading.Barrier(3), ("a1", "b", "a2")
    await soon(asyncio.gather(*(in_request(blocking, id, model, x, meeting) for id in ids)))
    seen = [(e.request, e.step, e.name, e.iteration) for e in await recorded(blocking, listener)]
    each = [("cell.bias", None), ("cell", 0), ("cell", 1), ("cell", 2)]
    assert sorted(seen, key=lambda row: row[1]) == [
        (*request, *tensor) for request in (("a1", 1), ("a2", 3)) for tensor in each
    ]
    async with listener.breakpoints("cell", request="held") as pauses:
        held = in_request(blocking, "held", model, x, threading.Barrier(1))
        pause = await soon(anext(pauses))
        other = await soon(in_request(blocking, "other", model, x, threading.Barrier(1)))
        assert torch.equal(other, expected) and not pause.ended
    assert torch.equal(await soon(held), expected)
    await asyncio.to_thread(attachment.detach)
    assert not (await listener.status()).jobs[0].notices


@pytest.mark.peer("torch")
async def test_the_trap_names_the_request_that_failed(blocking, listener):
    import torch

    model = torch.nn.Linear(2, 2)

    def serve():
        with dbgstream.torch.attach(model, blocking, trap=True):
            for id in ("a", "bad", "c", "d"):
                with blocking.request(id):
                    model(torch.full((1, 2), np.nan if id == "bad" else 1.0))
        blocking.flush()

    await asyncio.to_thread(serve)
    finding = dbgstream.why(listener.recording)
    assert (finding.request, finding.step) == ("bad", 2)
    assert {event.request for event in listener.recording.events()} == {"bad"}


async def test_a_report_that_comes_during_a_later_request_is_not_that_ones(pub, listener):
    pub.request("failed")
    with pub.request("later"):
        for step in (0, 1, 2):
            pub.note("trap", {}, step=step)
            pub.adapter.save("x", np.zeros(1), step)
    await pub.flush()
    expected = [None, "failed", "later"]
    assert [note.request for note in await listener.notes("trap")] == expected
    assert [event.request async for event in listener.events()] == expected


@pytest.mark.peer("jax")
async def test_compiled_jax_taps_carry_their_own_request(blocking, listener):
    import jax

    @jax.jit
    def model(x):
        # Large enough for XLA to go on in threads of its own.
        parts = [
            dbgstream.jax.tap("part", (x @ (x * 0 + n))[0, 0] / 400 / n, blocking) for n in (1, 2)
        ]

        def layer(y, _):
            y = y @ y / y[0, 0] / 400
            return y, dbgstream.jax.tap("layer", y[0, 0], blocking)

        return parts, jax.lax.scan(layer, x, length=2)

    def serve(number):
        jax.block_until_ready(model(np.full((400, 400), number, "f")))

    await in_request(blocking, "unwatched", serve, 1)
    await listener.watch("*", mode="values")
    await asyncio.gather(*(in_request(blocking, number, serve, number) for number in range(1, 9)))
    events = await recorded(blocking, listener)
    assert sorted((e.request, round(float(e.value)), e.name, e.iteration) for e in events) == [
        (str(n), n, name, i) for n in range(1, 9) for name in ("layer", "part") for i in (0, 1)
    ]
    async with listener.breakpoints("layer", request="20") as pauses:
        held = in_request(blocking, 20, serve, 20)
        pause = await soon(anext(pauses))
        await soon(in_request(blocking, 21, serve, 21))
        assert not pause.ended
    await soon(held)
    events = await recorded(blocking, listener)
    assert all(event.request in (None, f"{event.value:.0f}") for event in events)
    is_told = any("its request" in text for text in (await listener.status()).jobs[0].notices)
    assert is_told == any(event.request is None for event in events)
