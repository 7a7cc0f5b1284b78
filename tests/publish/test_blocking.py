import asyncio
import inspect
import subprocess
import sys
import threading

import numpy as np
import pytest

import dbgstream
from dbgstream import Publisher, connect_sync
from tests.support import DEADLINE, free_port, soon


def test_taps_arrive_and_steps_count(dbg_listener, dbg_tensors):
    with connect_sync(dbg_listener.url) as dbg:
        dbg.ready()
        for step in range(3):
            value = np.full(2, step)
            assert dbg.tap("x", value) is value
            dbg.step()
        dbg.flush()
        assert dbg.counters() == dbgstream.Counters(3, 0, 0)
    assert [(event.step, event.value[0]) for event in dbg_tensors.events("x")] == [
        (0, 0),
        (1, 1),
        (2, 2),
    ]


def test_it_has_the_methods_and_arguments_of_the_async_one():
    for name in dir(Publisher):
        if not name.startswith("_") and callable(getattr(Publisher, name)):
            blocking, awaited = getattr(dbgstream.SyncPublisher, name), getattr(Publisher, name)
            assert str(inspect.signature(blocking)) == str(inspect.signature(awaited))
    assert inspect.signature(connect_sync) == inspect.signature(Publisher)


def test_strict_calls_raise_and_closing_twice_leaves_no_thread():
    threads = set(threading.enumerate())
    dbg = connect_sync(f"localhost:{free_port()}", connect_timeout=0.1)
    with pytest.raises(dbgstream.ConnectTimeout):
        dbg.publish("x", 1)
    dbg.close()
    dbg.close()
    assert dbg.tap("x", 1, gated=False) == 1
    with pytest.raises(dbgstream.Closed):
        dbg.flush()
    assert set(threading.enumerate()) <= threads


async def test_a_pause_holds_only_its_own_thread_and_closing_releases_it(listener, events):
    dbg = await asyncio.to_thread(connect_sync, listener.url)
    async with listener.breakpoints("held") as pauses:
        await asyncio.to_thread(dbg.ready)
        first = asyncio.create_task(asyncio.to_thread(dbg.tap, "held", np.zeros(2)))
        pause = await soon(anext(pauses))
        await soon(asyncio.to_thread(dbg.publish, "free", 1))
        await pause.resume(value=[1, 2])
        assert (await soon(first)).tolist() == [1, 2]

        second = asyncio.create_task(asyncio.to_thread(dbg.tap, "held", 5))
        pause = await soon(anext(pauses))
        await asyncio.to_thread(dbg.close)
        assert await soon(second) == 5
        await soon(pause.wait_ended())


def test_barriers_run_before_a_step_so_late_taps_keep_theirs(dbg_sync_publisher, dbg_tensors):
    late = threading.Thread(target=dbg_sync_publisher.tap, args=("late", 1))
    started = []

    def barrier():
        if not started:
            started.append(late.start())
        late.join(DEADLINE)

    dbg_sync_publisher.add_barrier(barrier)
    dbg_sync_publisher.step()
    dbg_sync_publisher.flush()
    assert [event.step for event in dbg_tensors.events("late")] == [0]


_PARENT = """
import multiprocessing, sys
import dbgstream

def work(url):
    dbg = dbgstream.connect_sync(url)
    for number in range(100):
        dbg.publish("x", number)

if __name__ == "__main__":
    child = multiprocessing.get_context(sys.argv[1]).Process(target=work, args=sys.argv[2:])
    child.start()
    child.join()
"""


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_child_process_need_not_close_it(dbg_listener, dbg_tensors, tmp_path, method):
    (script := tmp_path / "parent.py").write_text(_PARENT)
    subprocess.run([sys.executable, script, method, dbg_listener.url], check=True, timeout=60)
    assert [event.value for event in dbg_tensors.events("x")] == list(range(100))
