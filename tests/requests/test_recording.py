"""Requests in a recording: selecting, listing, and the cap."""

import random

import numpy as np

from dbgstream import Recording, TensorEvent
from dbgstream._core.selection import Selection
from dbgstream._query.requests import list_requests
from dbgstream._store.recorder import Recorder


def event(step, request, value=0.0, name="x", **fields):
    described = {"dtype": "float64", "value": np.array(value), "run": "server"}
    return TensorEvent(name, step=step, request=request, **described | fields)


def test_pages_list_every_request_once_with_all_its_events(tmp_path):
    choose = random.Random(0)
    sent = [
        event(step, f"{'ab'[step % 2]}-{step}", choose.choice([0, 1, np.nan]), rank=step % 3)
        for step in range(1, 400)
        for _ in range(choose.randrange(1, 6))
    ]
    sent += [event(step, None) for step in range(0, 500, 7)]
    # Requests overlap, and a few last long.
    sent.sort(key=lambda e: e.step + choose.choice([0, 5, 20, 20, 300]))
    for moment, each in enumerate(sent):
        each.wall_time = float(moment)
    with Recorder(tmp_path, max_bytes=1 << 19, durable=False) as recorder:
        recorder.write(sent)
    recording = Recording(tmp_path)
    for pattern, start in (("*", ""), ("a-*", "a-"), ("b-3*", "b-3"), ("absent", "absent")):
        chosen = [e for e in sent if e.request and e.request.startswith(start)]
        assert [e.wall_time for e in recording.events(request=pattern)] == [
            e.wall_time for e in chosen
        ]
        expected = []
        for step in sorted({e.step for e in chosen}, reverse=True):
            own = [e for e in chosen if e.step == step]
            bad = sum(np.isnan(e.value) for e in own)
            expected.append((own[0].request, step % 3, own[0].wall_time, len(own), bad))
        listed, before = [], 1000
        while before is not None:
            page = list_requests(recording, Selection(request=pattern, steps=range(before)), 37)
            assert len(page.requests) <= 37
            listed += [
                (r.request, r.rank, r.wall_time, r.events, r.nonfinite) for r in page.requests
            ]
            before = page.next_before
        assert listed == expected


def test_ids_count_against_the_cap_and_go_with_their_events(tmp_path):
    cap = 1 << 20
    with Recorder(tmp_path, max_bytes=cap, durable=False) as recorder:
        for start in range(0, 20_000, 200):
            recorder.write([event(n, f"{n:0>250}") for n in range(start, start + 200)])
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= cap
    recording = Recording(tmp_path)
    assert [e.step for e in recording.events(request="*019999")] == [19_999]
    assert not list(recording.events(request="0" * 250))


async def test_a_listener_lists_its_requests(pub, control):
    for id in ("a", "b", "c"):
        with pub.request(id):
            await pub.publish("x", np.nan if id == "b" else 0)
    await pub.flush()
    page = await control.requests(limit=2)
    assert [(r.request, r.run, r.nonfinite) for r in page.requests] == [
        ("c", "server", 0),
        ("b", "server", 1),
    ]
    rest = await control.requests(before=page.next_before)
    assert ([r.request for r in rest.requests], rest.next_before) == (["a"], None)
