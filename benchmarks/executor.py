"""The executor: a scalar while loop beside TensorFlow, and MiniLM beside ONNX Runtime."""

import asyncio
import contextlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import interleave, ratio
from dbgstream import Listener, Publisher
from dbgstream.graph import Executor, Graph, Watch, ops

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

CLOSED_ITERATIONS = 30_000
WATCHED_ITERATIONS = 2_000


def our_listener(pipe):
    """Sends its URL, then a word whenever a loop's last tensor has arrived as an array."""

    async def serve():
        async with Listener(port=0) as listener, listener.subscribe("*") as events:
            pipe.send(listener.url)
            async for event in events:
                if event.value == WATCHED_ITERATIONS:
                    pipe.send("done")

    asyncio.run(serve())


def tensorflows_listener(pipe):
    import grpc
    from tensorflow.python.debug.lib import debug_data, debug_service_pb2_grpc, grpc_debug_server

    class Handler:
        def on_core_metadata_event(self, event):
            pass

        def on_graph_def(self, graph_def, device_name, wall_time):
            pass

        def on_value_event(self, event):
            if debug_data.load_tensor_from_event(event) == WATCHED_ITERATIONS:
                pipe.send("done")

    server = grpc.server(ThreadPoolExecutor(2))
    servicer = grpc_debug_server.EventListenerBaseServicer(0, Handler)
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    pipe.send(f"grpc://127.0.0.1:{port}")
    server.wait_for_termination()


@contextlib.contextmanager
def in_another_process(listener):
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    process = context.Process(target=listener, args=[other_end], daemon=True)
    process.start()
    other_end.close()
    try:
        yield pipe
    finally:
        process.kill()
        process.join()


def timed(function, *arguments):
    def measure():
        start = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start

    return measure


def detail(samples, scale, unit):
    return ", ".join(f"{x} {statistics.median(samples[x]) * scale:.3g} {unit}" for x in samples)


def tensorflows_loop(pipe):
    import tensorflow as tf
    from tensorflow.python.debug.lib import debug_utils

    v1 = tf.compat.v1
    v1.disable_control_flow_v2()
    with tf.Graph().as_default():
        n = v1.placeholder("int32", ())
        out = tf.while_loop(lambda i: i < n, lambda i: [tf.add(i, 1, name="inc")], [0])
        session = v1.Session()
    watching = v1.RunOptions()
    debug_utils.add_debug_tensor_watch(watching, "while/inc", debug_urls=pipe.recv())

    def watched():
        session.run(out, {n: WATCHED_ITERATIONS}, watching)
        pipe.recv()

    return lambda: session.run(out, {n: CLOSED_ITERATIONS}), watched


def loops(run, publisher, pipe, their_pipe):
    graph = Graph()
    n = graph.placeholder("n", "int32", ())
    out = ops.while_loop(lambda i: i < n, lambda i: ops.add(i, 1, name="inc"), [graph.constant(0)])
    executor = Executor(graph, publisher)

    def closed():
        run(executor.run(out, {n: CLOSED_ITERATIONS}))

    def watched():
        run(executor.run(out, {n: WATCHED_ITERATIONS}, watches=[Watch("body/inc", gated=False)]))
        run(publisher.flush())
        pipe.recv()

    their_closed, their_watched = tensorflows_loop(their_pipe)
    times = interleave({"ours": timed(closed), "TensorFlow": timed(their_closed)})
    title = "while loop, gates closed: time / TensorFlow's unwatched"
    ratio(title, *times.values(), at_most=4, detail=detail(times, 1e6 / CLOSED_ITERATIONS, "µs"))
    times = interleave({"TensorFlow": timed(their_watched), "ours": timed(watched)})
    title = "while loop, one tensor watched: speed / TensorFlow's"
    ratio(title, *times.values(), at_least=5, detail=detail(times, 1e6 / WATCHED_ITERATIONS, "µs"))


def minilm(run, publisher):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    ids = np.random.default_rng(0).integers(1000, 20000, (8, 128))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    executor, session = Executor(Graph.load(path), publisher), onnxruntime.InferenceSession(path)

    def rested(measure):
        # ONNX Runtime's threads spin after a run, which would slow whoever is next.
        return lambda: time.sleep(0.1) or measure()

    ours = timed(lambda: run(executor.run("last_hidden_state", feeds)))
    times = interleave(
        {"ours": rested(ours), "ONNX Runtime": rested(timed(session.run, None, feeds))}, 31
    )
    title = "MiniLM, batch 8x128, gates closed: time / ONNX Runtime's"
    ratio(title, *times.values(), at_most=1.4, detail=detail(times, 1e3, "ms"))


def main():
    with (
        in_another_process(our_listener) as pipe,
        in_another_process(tensorflows_listener) as their_pipe,
        asyncio.Runner() as runner,
    ):
        publisher = runner.run(Publisher(pipe.recv()).__aenter__())
        try:
            loops(runner.run, publisher, pipe, their_pipe)
            minilm(runner.run, publisher)
        finally:
            runner.run(publisher.__aexit__(None, None, None))


if __name__ == "__main__":
    main()
