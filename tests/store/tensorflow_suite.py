"""TensorFlow's own debugger tests, on dumps that went through our listener and our export.

Run in a process of its own, since TensorFlow's modes and gate tables are global.
"""

import json
import os
import sys
import tempfile
import threading
import unittest
from collections import Counter
from pathlib import Path
from unittest import mock

import tensorflow.compat.v1 as tf
from anyio.from_thread import start_blocking_portal

import dbgstream
from dbgstream._core.selection import Selection
from dbgstream._store.export import export

tf.disable_v2_behavior()

from tensorflow.python.debug.lib import debug_utils, session_debug_testlib  # noqa: E402


def through(listener, exported):
    class ThroughDbgstream(session_debug_testlib.SessionDebugTestBase):
        _num_concurrent_runs = 3

        def setUp(self):
            super().setUp()
            self._dump_roots = [os.path.join(self._dump_root, str(n)) for n in range(3)]
            self._directories, self._done = {}, Counter()
            plain_run = tf.Session.run

            def run_then_export(*arguments, **options):
                try:
                    return plain_run(*arguments, **options)
                finally:
                    if threading.current_thread() is threading.main_thread():
                        self._export()

            self.enterContext(mock.patch.object(tf.Session, "run", run_then_export))

        def _url_for(self, directory):
            """The path of a URL becomes the name of the run."""
            run = f"/{self._testMethodName}/{os.path.basename(directory)}"
            self._directories[run] = directory
            return listener.url + run

        def _export(self):
            """The tests expect a dump to hold only the steps since they last looked."""
            for run, directory in self._directories.items():
                steps = [note.step for note in listener.recording.notes("run", run=run)]
                new, self._done[run] = steps[self._done[run] :], len(steps)
                steps = range(min(new, default=0), max(new, default=-1) + 1)
                if list(listener.recording.events(run=run, step=steps, limit=1)):
                    chosen = Selection(run=run, steps=steps)
                    done = export(listener.recording, directory, "tfdbg", chosen, overwrite=True)
                    exported[self._testMethodName] = done.left_out

        def _debug_urls(self, run_number=None):
            return [self._url_for(self._dump_root)]

        def _debug_dump_dir(self, run_number=None):
            return self._dump_root

        def _get_concurrent_debug_urls(self):
            return list(map(self._url_for, self._dump_roots))

    return ThroughDbgstream


def dump_to_files(directory):
    with tf.Graph().as_default(), tf.Session() as session:
        x = tf.placeholder(tf.float32, [2], name="x")
        y = tf.log(x, name="scope/y")
        options = tf.RunOptions()
        debug_utils.watch_graph(options, session.graph, debug_urls=f"file://{directory}")
        for step, fed in enumerate([[1, 1], [1, -1]]):
            options.debug_options.global_step = 10 + step
            session.run(y, {x: fed}, options)


def main(output):
    exported = {}
    with tempfile.TemporaryDirectory() as directory, start_blocking_portal() as portal:
        opened = portal.wrap_async_context_manager(dbgstream.Listener(port=0, record=directory))
        with opened as listener:
            suite = unittest.defaultTestLoader.loadTestsFromTestCase(through(listener, exported))
            result = unittest.TextTestRunner().run(suite)
    report = {"run": result.testsRun, "passed": result.wasSuccessful(), "left_out": exported}
    report["skipped"] = [test._testMethodName for test, _ in result.skipped]
    (output / "report.json").write_text(json.dumps(report))
    dump_to_files(output / "dump")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
