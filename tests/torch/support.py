"""A real listener beside a job that has no event loop, and torch imported only on use."""

import functools
import importlib
import logging
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
from anyio.from_thread import start_blocking_portal

import dbgstream

DEADLINE = 240
JOBS = Path(__file__).with_name("jobs")


class Later:
    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name.startswith("_"):  # pytest inspects every global while it collects
            raise AttributeError(name)
        return getattr(importlib.import_module(self._module), name)


torch, nn, models = Later("torch"), Later("torch.nn"), Later("tests.torch.models")
adapter = Later("dbgstream.torch")


class Station:
    """A recording listener with blocking methods."""

    def __init__(self, stack, directory):
        self.directory = directory
        self.portal = stack.enter_context(start_blocking_portal())
        self.listener = stack.enter_context(self.entered(dbgstream.Listener(0, record=directory)))
        self.url = self.listener.url

    def entered(self, manager):
        return self.portal.wrap_async_context_manager(manager)

    def call(self, function, *args, **kwargs):
        task = self.portal.start_task_soon(functools.partial(function, *args, **kwargs))
        return task.result(DEADLINE)

    def watch(self, pattern, mode="values", **filters):
        rule = self.call(self.listener.watch, pattern, mode=mode, **filters)
        assert not rule.unconfirmed
        return rule

    def unwatch(self, rule):
        self.call(self.listener.unwatch, rule)

    def sync(self):
        pass

    def events(self, pattern="*", **filters):
        self.sync()
        return list(self.listener.recording.events(pattern, **filters))

    def notes(self, kind):
        self.sync()
        return self.listener.recording.notes(kind)

    def notices(self):
        return [note.data["text"] for note in self.notes("notice")]

    def names(self):
        self.sync()
        return {name.name: name for name in self.call(self.listener.names)}

    def why(self):
        self.sync()
        return dbgstream.why(self.listener.recording)

    def next_pause(self, pauses):
        return self.call(pauses.__anext__)


class Rig(Station):
    """A station and a job in this process."""

    def __init__(self, stack, directory):
        super().__init__(stack, directory)
        self._stack = stack
        self.dbg = self.connect()

    def connect(self, **options):
        self.dbg = self._stack.enter_context(dbgstream.connect_sync([self.url], **options))
        self.dbg.ready()
        return self.dbg

    def attach(self, model, **options):
        return self._stack.enter_context(adapter.attach(model, self.dbg, **options))

    def sync(self):
        self.dbg.flush(timeout=DEADLINE)

    def value(self, name, **filters):
        (event,) = self.events(name=name, **filters)
        return event.value

    def edit(self, pattern, job, change):
        """Runs `job`, replacing the value at its one pause by `change(value)`."""
        with ThreadPoolExecutor(1) as pool, self.entered(self.listener.breakpoints(pattern)) as ps:
            running = pool.submit(job)
            pause = self.next_pause(ps)
            self.call(pause.resume, value=change(pause.event.value))
            return running.result(DEADLINE)


@contextmanager
def no_swallowed_errors():
    """The adapter logs its own failures instead of raising them; tests must not miss one."""
    from dbgstream._adapt import guard

    guard.failures.clear()
    failures = []
    handler = logging.Handler()
    handler.emit = lambda record: record.exc_info and failures.append(record.exc_info[1])
    with ExitStack() as stack:
        logging.getLogger("dbgstream").addHandler(handler)
        stack.callback(logging.getLogger("dbgstream").removeHandler, handler)
        yield
    if failures:
        raise failures[0]


def assert_same(array, tensor):
    expected = tensor.detach().numpy()
    assert array.dtype == expected.dtype
    np.testing.assert_array_equal(array, expected, strict=True)


def blamed(finding):
    return finding.step, finding.module, finding.pass_, finding.cause


def dbgstream_command(*arguments):
    return [str(Path(sys.executable).with_name("dbgstream")), *map(str, arguments)]


def cli(*arguments, **options):
    options = {"capture_output": True, "text": True, "timeout": DEADLINE, **options}
    return subprocess.run(dbgstream_command(*arguments), **options)


@contextmanager
def started(command, **options):
    """A process, with whatever it starts, that does not outlive the test."""
    with subprocess.Popen(command, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
