"""A long-lived process that runs the functions of programs.py: importing TensorFlow is slow."""

import asyncio
import importlib
import os
import signal
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import get_context


def _start(log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.environ.update(no_grpc_proxy="127.0.0.1,localhost")


def _run(name, arguments, options):
    try:
        return getattr(importlib.import_module("tests.tfdbg.programs"), name)(*arguments, **options)
    except Exception as error:  # unpickling TensorFlow's own would import it
        raise RuntimeError(f"{type(error).__name__}: {error}") from error


class Peer:
    """`peer.name(...)` starts `programs.name(...)` there, and returns a future."""

    def __init__(self, log):
        self._log, self._pool, self._calls = log, None, []

    def __getattr__(self, name):
        return partial(self._call, name)

    def _call(self, name, *arguments, **options):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, get_context("spawn"), _start, (self._log,))
            self._pid = self._pool.submit(os.getpid)
        self._calls.append(self._pool.submit(_run, name, arguments, options))
        return asyncio.ensure_future(asyncio.wait_for(asyncio.wrap_future(self._calls[-1]), 200))

    @property
    def stderr(self):
        return self._log.read_text()

    def reset(self):
        """A test that failed may have left it hanging, or dead."""
        calls, self._calls = self._calls, []
        if not all(call.done() and not (call.cancelled() or call.exception()) for call in calls):
            self.stop()
        self._log.write_text("")

    def stop(self):
        if self._pool:
            with suppress(ProcessLookupError):
                os.kill(self._pid.result(), signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None
