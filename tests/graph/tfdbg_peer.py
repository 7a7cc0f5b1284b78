"""The executor with TensorFlow's debugger on the other side. Prints what went wrong, as JSON."""

import asyncio
import json
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.debug import debug_service_pb2
from tensorflow.python.debug.lib import (
    debug_data,
    debug_service_pb2_grpc,
    debug_utils,
    grpc_debug_server,
)

from dbgstream import Publisher
from dbgstream.graph import Executor, Graph, Watch, ops
from tests.graph.tensorflow_peer import problem

v1 = tf.compat.v1


def counting_graph():
    graph = Graph()
    start = ops.identity(graph.placeholder("i", "int32", ()), name="start", device="GPU")
    loop = ops.while_loop(
        lambda i: i < 4, lambda i: ops.add(i, 1, name="inc"), [start], name="loop"
    )
    ops.mul(loop[0], np.arange(2000), name="out")
    ops.cond(start > 0, lambda: ops.neg(start), lambda: start, name="if")
    return graph


def dump(graph, *runs):
    async def write():
        async with Publisher(f"file://{root}") as publisher:
            executor = Executor(graph, publisher)
            for fetches, feeds, watches in runs:
                await executor.run(fetches, feeds, watches=watches)

    root = tempfile.mkdtemp(dir=sys.argv[1])
    asyncio.run(write())
    return debug_data.DebugDumpDir(root, validate=True)


def dump_loads_with_its_graph():
    loaded = dump(counting_graph(), ("out", {"i": 1}, None), ("if/Merge", {"i": 5}, None))
    assert loaded.loaded_partition_graphs()
    assert loaded.get_tensors("loop/body/inc", 0, "DebugIdentity") == [2, 3, 4]
    assert loaded.get_tensors("out", 0, "DebugIdentity")[0].tolist() == list(range(0, 8000, 4))
    assert loaded.get_tensors("if/Merge", 0, "DebugIdentity") == [-5]
    device = loaded.dumped_tensor_data[0].device_name
    assert loaded.node_op_type("loop/body/inc", device) == "Add"
    assert loaded.node_inputs("out", device_name=device) == ["loop/Exit", "out/input_1"]
    runs = {run.global_step: run.output_names for run in loaded.core_metadata}
    assert runs == {0: ["out:0"], 1: ["if/Merge:0"]}


def debug_ops_equal_tensorflows():
    odd = np.float32([np.nan, -np.inf, np.inf, 0, -0.0, -3, 0.1, 2, 7, -1])
    values = [odd, odd.reshape(2, 5).astype(float), odd[:3], odd[:0], np.int32([[-4, 0, 9]])]
    values += [np.array([True, False]), np.random.default_rng(0).normal(1e4, 1, 9000).astype("f")]
    variants = ["", "(lower_bound=-1;upper_bound=0.1)", "(mute_if_healthy=true)"]
    compared = 0
    for value in values:
        for op in ["DebugNanCount", *(f"DebugNumericSummary{x}" for x in variants)]:
            if value.dtype == bool and op == "DebugNanCount":
                continue
            graph = Graph()
            graph.constant(value, name="x")
            ours = dump(graph, ("x", {}, [Watch("x", ops=op)])).dumped_tensor_data
            theirs = dumped_by_tensorflow(value, op)
            assert [x.watch_key for x in ours] == [x.watch_key for x in theirs], (value, op)
            for a, b in zip(ours, theirs, strict=True):
                np.testing.assert_allclose(a.get_tensor(), b.get_tensor(), 1e-5, strict=True)
                compared += 1
    assert compared > 20


def dumped_by_tensorflow(value, op):
    root, options, config = tempfile.mkdtemp(dir=sys.argv[1]), v1.RunOptions(), v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    debug_utils.add_debug_tensor_watch(options, "x", 0, op, f"file://{root}")
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        session.run(tf.identity(tf.constant(value, name="x")), options=options)
    return debug_data.DebugDumpDir(root).dumped_tensor_data


class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
    values, held, release = [], threading.Semaphore(0), threading.Semaphore(0)
    server = None

    def __init__(self):
        pass

    def on_core_metadata_event(self, event):
        pass

    def on_graph_def(self, graph_def, device_name, wall_time):
        pass

    def on_value_event(self, event):
        key = event.summary.value[0].node_name
        self.values.append((key, debug_data.load_tensor_from_event(event).tolist()))
        if (key.split(":")[0], 0, "DebugIdentity") in self.server.breakpoints:
            self.held.release()
            assert self.release.acquire(timeout=60)
            return debug_service_pb2.EventReply()
        return None


async def gate_and_pause(url, listener):
    async with Publisher(url) as publisher:
        executor = Executor(counting_graph(), publisher)

        async def run():
            Handler.values.clear()
            await executor.run("out", {"i": 1})
            await publisher.flush()
            return list(Handler.values)

        assert await run() == []
        offered = {(x.node_name, x.output_slot) for x in listener.gated_grpc_debug_watches()}
        assert {("loop/body/inc", 0), ("loop/Switch", 1)} <= offered
        listener.request_watch("loop/body/inc", 0, "DebugIdentity")
        assert await run() == [("loop/body/inc:0:DebugIdentity", n) for n in (2, 3, 4)]
        listener.request_watch("start", 0, "DebugIdentity", breakpoint=True)
        paused = asyncio.create_task(run())
        assert await asyncio.to_thread(Handler.held.acquire, timeout=60)
        sent = publisher.counters().sent
        assert not (await asyncio.wait([paused], timeout=0.2))[0]
        assert publisher.counters().sent == sent
        # This rides on the reply that ends the pause, so it holds for the rest of the run.
        listener.request_unwatch("loop/body/inc", 0, "DebugIdentity")
        Handler.release.release()
        assert await paused == [("start:0:DebugIdentity", 1)]


def listener_gates_and_pauses():
    Handler.server = listener = grpc_debug_server.EventListenerBaseServicer(0, Handler)
    server = grpc.server(ThreadPoolExecutor(4))
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(listener, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        asyncio.run(asyncio.wait_for(gate_and_pause(f"grpc://127.0.0.1:{port}", listener), 100))
    finally:
        server.stop(0).wait()


if __name__ == "__main__":
    json.dump({name: problem(globals()[name]) for name in sys.argv[2:]}, sys.stdout)
