"""The command line, the page, `Listener` and `Client` give one answer."""

import asyncio
import re
from contextlib import asynccontextmanager

import numpy as np
import pytest

from dbgstream import Client, InvalidArgument, Name, NotFound
from dbgstream._core.events import EVIDENCE, IDENTITY
from dbgstream._listen.remote import Remote
from tests.cli.support import cli, cli_json
from tests.store.builders import record, stats_only, tensor
from tests.web.site import site

NAN = np.nan
BAD = np.array([NAN, NAN, 1, NAN, NAN, 3])


class Faces:
    def __init__(self, page, client, directory):
        self.page, self.client = page, client
        self.controls = client, page.listener
        live = "--url", page.listener.url, "--token", page.listener.token
        self._places = ("--record", directory), live

    async def show(self, *arguments, run=cli_json):
        """What `show` prints of the recording, and of the live listener."""
        return [await asyncio.to_thread(run, "show", *arguments, *place) for place in self._places]

    async def values(self, name, **where):
        """The value as each face gives it, with None for NaN."""
        flags = [text for key, value in where.items() for text in (f"--{key}", value)]
        found = [shown["value"] for shown in await self.show(name, ":", *flags)]
        # The page's tree names the slot and op, and its other links do not.
        for key in ({}, {"slot": 0, "op": IDENTITY}):
            grid = await self.page.get("tensor/grid", name=name, **key, **where)
            found += grid["values"]
        found += [(await each.find(name, **where)).event.value for each in self.controls]
        return [[None if np.isnan(float(x)) else x for x in value] for value in found]

    async def nans(self, name):
        """The NaNs in the name's whole history, as each face counts them."""
        counts = [
            sum(e["stats"]["nan"] for e in shown["history"]) for shown in await self.show(name)
        ]
        for shown in await self.show(name, "--rows", 2, run=cli):
            counts.append(
                sum(map(int, re.findall(r"^\d.* (\d+) NaN$", shown.stdout.split("Step")[0], re.M)))
            )
        for key in ({}, {"slot": 0, "op": IDENTITY}):
            counts.append(sum((await self.page.get("series", name=name, **key))["nan"]))
        counts.append(sum((await self.page.get("map", pattern=name))["rows"][0]["nan"]))
        for control in self.controls:
            counts.append((await control.history(name)).nan.sum())
            counts.append((await control.health_map(name)).nan.sum())
        return set(counts)


@pytest.fixture
def faces(tmp_path):
    @asynccontextmanager
    async def serve(*items):
        record(tmp_path / "runs", items).close()
        async with (
            site(record=tmp_path / "runs") as page,
            Client(page.listener.url, token=page.listener.token) as client,
        ):
            yield Faces(page, client, tmp_path / "runs")

    return serve


def healthy(name, steps=3):
    return [stats_only(name, np.ones(6), step=step, seq=step) for step in range(steps)]


async def test_evidence_gives_its_value_to_the_event_that_it_copies_and_counts_once(faces):
    event, copy = stats_only("x", BAD, step=3, seq=3), tensor("x", BAD, step=3, seq=4, op=EVIDENCE)
    async with faces(*healthy("x"), event, copy) as all_:
        assert await all_.values("x") == [[None, None, 1, None, None, 3]] * 6
        assert await all_.nans("x") == {4}
        assert (await all_.client.find("x")).occurrences == 1
        assert (await all_.client.history(f"x:0:{EVIDENCE}")).nan.tolist() == [4]


@pytest.mark.parametrize("watched", [0, 3, 4])
async def test_evidence_that_copies_no_event_counts(faces, watched):
    """The input was never watched, not in that step, or while it still held other numbers."""
    others = [tensor("input/0", BAD[2:3], step=step, op=EVIDENCE) for step in (0, 1)]
    saved = tensor("input/0", BAD, step=3, seq=9, op=EVIDENCE)
    async with faces(*others, *healthy("input/0", watched), saved) as all_:
        assert await all_.values("input/0") == [[None, None, 1, None, None, 3]] * 6
        assert await all_.nans("input/0") == {4}


async def test_evidence_of_one_call_is_not_shown_for_another(faces):
    calls = [stats_only("x", value, seq=n, iteration=n) for n, value in enumerate([[1.0], [NAN]])]
    async with faces(*calls, tensor("x", [NAN], seq=2, op=EVIDENCE)) as all_:
        first, second = [(await all_.client.find("x", iteration=n)).event for n in (0, 1)]
        assert (first.value, first.stats.max, second.value.size) == (None, 1, 1)
        assert (await all_.page.get("tensor", name="x", occurrence=0))["histogram"] is None


async def test_a_name_means_the_newest_run_its_lowest_rank_and_its_first_slot(faces):
    async with faces(
        tensor("x", [1.0], run="old", step=9),
        tensor("x", [2.0], run="new", rank=1),
        tensor("x", [3.0], run="new", rank=1, slot=1, seq=1),
        tensor("x", [4.0], run="new", rank=2, step=5),
    ) as all_:
        assert await all_.values("x") == [[2]] * 6
        assert await all_.values("x", step=5) == [[4]] * 6
        assert await all_.values("x", step=9) == [[1]] * 6
        assert (await all_.client.find("x:1")).event.value == [3]
        assert (await all_.client.history("x")).max.tolist() == [2]


async def test_of_several_bad_events_in_a_step_the_first_is_meant(faces):
    values = [[np.inf, 0], [NAN, 1], [NAN, 2]]
    async with faces(*(tensor("x", v, seq=seq) for seq, v in enumerate(values))) as all_:
        assert await all_.values("x") == [[None, 1]] * 6


async def test_show_folds_a_long_history_at_the_listener(faces, monkeypatch):
    series = [tensor("x", [step, step + 2.0], step=step) for step in range(5000, 8000)]
    async with faces(tensor("other", 0.0), *series) as all_:
        sent = []
        items = Remote._items

        async def counting(*arguments):
            async for item in items(*arguments):
                sent.append(item)
                yield item

        monkeypatch.setattr(Remote, "_items", counting)
        recorded, live = await all_.show("x", "--rows", 3, run=cli)
        assert recorded.stdout == live.stdout
        assert re.search(r"^6000-6999 +6000 +7001 +6500 +288\.7$", live.stdout, re.M)
        assert 0 < len(sent) < 100


async def test_a_module_that_is_called_twice_leads_back_to_the_origin(faces):
    """fc1, act, fc2, act: the first call of `act` makes the NaN, and `fc2` only hands it on."""
    names = [
        Name("fc1", kind="Linear", run="run"),
        Name("act", kind="Log", inputs=("fc1", "fc2"), run="run"),
        Name("fc2", kind="Linear", inputs=("act",), run="run"),
    ]
    order = [("fc1", -1.0), ("act", NAN), ("fc2", NAN), ("act", NAN)]
    events = [stats_only(name, [x], seq=seq) for seq, (name, x) in enumerate(order)]
    async with faces(*names, *events, tensor("fc1", [-1.0], seq=9, op=EVIDENCE)) as all_:
        for occurrence, expected in [
            (0, [("act", 0, ["fc1"], 1), ("fc1", -1, [], 0), ("fc2", 1, ["act"], 2)]),
            (1, [("act", 0, ["fc1", "fc2"], 3), ("fc1", -1, [], 0), ("fc2", -1, ["act"], 2)]),
        ]:
            nodes = (await all_.page.get("graph", name="act", occurrence=occurrence))["nodes"]
            assert [
                (n["name"], n["level"], n["inputs"], n["event"]["seq"]) for n in nodes
            ] == expected
            nodes = (await all_.client.neighbours("act", occurrence=occurrence)).nodes
            assert [(n.name, n.level, list(n.inputs), n.event.seq) for n in nodes] == expected
            assert nodes[1].kind == "Linear"


async def test_an_input_that_tensorflow_sent_late_is_still_an_input(faces):
    loop = {"merge": ("next",), "log": ("merge",), "add": ("log",), "next": ("add",)}
    names = [
        Name(name, kind="NextIteration" if name == "next" else "", inputs=inputs, run="run")
        for name, inputs in loop.items()
    ]
    async with faces(*names, tensor("add", NAN, seq=1), tensor("log", NAN, seq=2)) as all_:
        centre, source, *_ = (await all_.client.neighbours("add")).nodes
        assert (centre.inputs, source.level, source.event.stats.nan) == (("log",), -1, 1)


async def test_empty_answers_and_mistakes_cross_the_wire(faces):
    async with faces(tensor("x", [1.0]), Name("closed", run="run")) as all_:
        for control in all_.controls:
            assert (await control.history("closed")).events.size == 0
            assert (await control.health_map("z*")).names == []
            assert (await control.neighbours("closed")).nodes[0].event is None
            with pytest.raises(NotFound, match="no job has offered the name 'y'"):
                await control.find("y")
            with pytest.raises(NotFound, match="nothing is recorded of 'x' at step 4"):
                await control.find("x", step=4)
            with pytest.raises(InvalidArgument, match="buckets must be"):
                await control.history("x", buckets=0)


async def test_another_debug_op_is_not_the_tensor_and_a_value_beats_statistics(faces):
    async with faces(
        tensor("x", [1.0], seq=0),
        stats_only("x", [2.0], seq=1),
        tensor("x", [0], seq=2, op="DebugNanCount"),
    ) as all_:
        assert await all_.values("x") == [[1]] * 6
        newest = await all_.page.get("events", name="x", op=IDENTITY, reverse=1, limit=1)
        assert [event["seq"] for event in newest] == [1]
