"""The executor: a scalar while loop beside TensorFlow, and models beside ONNX Runtime.

python -m benchmarks.executor [loops] [minilm] [resnet] [stalls]
"""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import figure, interleave, ratio
from dbgstream import Listener, Publisher
from dbgstream.graph import Executor, Graph, Watch, ops

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

CLOSED_ITERATIONS = 30_000
WATCHED_ITERATIONS = 2_000
LAYER = "/encoder/layer.2/output/LayerNorm/Add_1_output_0"


def softmax(layer):
    return f"/encoder/layer.{layer}/attention/self/Softmax_output_0"


def our_listener(pipe):
    """Sends its URL, then a word whenever a loop's last tensor has arrived as an array."""

    async def serve():
        async with Listener(port=0) as listener, listener.subscribe("*") as events:
            for layer in range(6):
                await listener.watch(softmax(layer), mode="values", request=f"softmax-{layer}")
            await listener.watch(LAYER, mode="values", request="layer")
            await listener.watch("block4", mode="values", request="block")
            pipe.send(listener.url)
            async for event in events:
                if event.name == "body/inc" and event.value == WATCHED_ITERATIONS:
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


def loops(run, publisher, pipe):
    with in_another_process(tensorflows_listener) as their_pipe:
        compare_loops(run, publisher, pipe, their_pipe)


def compare_loops(run, publisher, pipe, their_pipe):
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


def minilm_path():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(*shape):
    ids = np.random.default_rng(0).integers(1000, 20000, shape)
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def beside_runtime(run, path, name, feeds, cases, repeats, rounds=31):
    """`cases` are a title, an executor, the id of its requests, and a target."""
    import onnxruntime

    session = onnxruntime.InferenceSession(path)

    async def runtime():
        session.run(None, feeds)

    async def ours(executor, request):
        with executor.publisher.request(request):
            await executor.run(executor.graph.outputs, feeds)

    async def series(function, *arguments):
        # ONNX Runtime's threads spin after a run, which would slow whoever is next.
        await asyncio.sleep(0.06)
        await function(*arguments)
        start = time.perf_counter()
        for _ in range(repeats):
            await function(*arguments)
        return (time.perf_counter() - start) / repeats

    for _, executor, request, _ in cases:
        before = executor.publisher.counters().sent
        run(ours(executor, request))
        run(executor.publisher.flush())
        assert executor.publisher.counters().sent - before == (request != "closed")
    contenders = {
        "ONNX Runtime": lambda: run(series(runtime)),
        "in a thread": lambda: run(series(asyncio.to_thread, session.run, None, feeds)),
    }
    for title, *arguments, _ in cases:
        contenders[title] = lambda arguments=arguments: run(series(ours, *arguments))
    times = interleave(contenders, rounds)
    title = f"{name}, ONNX Runtime in a thread: time / its own"
    ratio(title, times["in a thread"], times["ONNX Runtime"])
    for title, *_, target in cases:
        pair = {"ours": times[title], "ONNX Runtime": times["ONNX Runtime"]}
        title = f"{name}, {title}: time / ONNX Runtime's"
        ratio(title, *pair.values(), at_most=target, detail=detail(pair, 1e3, "ms"))


def minilm(run, publisher, pipe):
    path = minilm_path()
    graph = Graph.load(path)
    fused = Executor(graph, publisher, fused=True, trap=True)
    cases = [
        ("fused, trap on", fused, "closed", 1.05),
        ("a layer open", fused, "layer", 1.2),
        ("a softmax open", fused, "softmax-3", 1.2),
        ("node by node", Executor(graph, publisher), "closed", 1.4),
    ]
    beside_runtime(run, path, "MiniLM 8x128", tokens(8, 128), cases, 1)
    beside_runtime(run, path, "MiniLM 1x16", tokens(1, 16), [(*cases[0][:3], 1.15)], 30)


def resnet18(path):
    """With random weights, and batch norms left for ONNX Runtime to fold."""
    import onnx

    nodes, weights, rng = [], [], np.random.default_rng(0)

    def add(op, *inputs, name=None, **attrs):
        names = [x if isinstance(x, str) else weight(x) for x in inputs]
        nodes.append(onnx.helper.make_node(op, names, [name or f"t{len(nodes)}"], **attrs))
        return nodes[-1].output[0]

    def weight(array):
        weights.append(onnx.numpy_helper.from_array(np.float32(array), f"w{len(weights)}"))
        return weights[-1].name

    def conv(x, before, after, size, stride):
        kernel = rng.normal(0, (before * size**2) ** -0.5, (after, before, size, size))
        x = add("Conv", x, kernel, strides=[stride] * 2, pads=[size // 2] * 4)
        return add("BatchNormalization", x, *rng.uniform(0.5, 1, (4, after)))

    x, before = add("Relu", conv("image", 3, 64, 7, 2)), 64
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block, after in enumerate([64, 64, 128, 128, 256, 256, 512, 512], 1):
        y = conv(add("Relu", conv(x, before, after, 3, after // before)), after, after, 3, 1)
        shortcut = x if before == after else conv(x, before, after, 1, 2)
        x, before = add("Relu", add("Add", y, shortcut), name=f"block{block}"), after
    features = add("Flatten", add("GlobalAveragePool", x))
    add("Gemm", features, rng.normal(0, 0.04, (512, 1000)), name="logits")
    image = onnx.helper.make_tensor_value_info("image", 1, ["N", 3, 224, 224])
    logits = onnx.helper.make_tensor_value_info("logits", 1, ["N", 1000])
    graph = onnx.helper.make_graph(nodes, "resnet18", [image], [logits], weights)
    opsets = [onnx.helper.make_opsetid("", 17)]
    onnx.save(onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def resnet(run, publisher, pipe):
    with tempfile.NamedTemporaryFile(suffix=".onnx") as file:
        resnet18(file.name)
        fused = Executor(Graph.load(file.name), publisher, fused=True, trap=True)
        feeds = {"image": np.random.default_rng(0).random((4, 3, 224, 224), np.float32)}
        cases = [("fused, trap on", fused, "closed", 1.05), ("a block open", fused, "block", 1.2)]
        beside_runtime(run, file.name, "ResNet-18 4x224", feeds, cases, 1)


async def longest_stall(work):
    """The most milliseconds that the event loop was late meanwhile."""
    task, longest = asyncio.ensure_future(work), 0.0
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - start - 0.001)
    await task
    return longest * 1e3


def stalls(run, publisher, pipe):
    graph = Graph.load(minilm_path())
    executor = Executor(graph, publisher, fused=True, trap=True)
    good, bad = tokens(1, 16), tokens(1, 16)
    bad["attention_mask"][0, 3] = 3

    async def serve(request, feeds=good):
        with publisher.request(request):
            await executor.run(graph.outputs, feeds)

    async def explained():
        await serve("bad", bad)
        await executor.wait_for_trap()

    async def large():
        await Executor(plain, publisher, trap=True).run(negated, {x: doubles})

    async def processor_time(feeds):
        start = time.process_time()
        for _ in range(300):
            await serve("flood", feeds)
        await executor.wait_for_trap()
        return time.process_time() - start

    plain = Graph()
    x = plain.placeholder("x", "float32")
    negated, doubles = -x, np.ones(1 << 25)
    gc.collect()  # that of the imports is due, and would fall on the first run
    for title, works in {
        "the first run": [serve("closed")],
        "building a cut": [serve(f"softmax-{layer}") for layer in range(6)],
        "a replay": [explained() for _ in range(8)],
        "a feed of 256 MiB to convert": [large() for _ in range(3)],
    }.items():
        samples = [run(longest_stall(work)) for work in works]
        figure(f"longest stall of the event loop, {title}", samples, "ms", at_most=10)
    times = interleave(
        {"bad": lambda: run(processor_time(bad)), "good": lambda: run(processor_time(good))}, 3
    )
    ratio("a flood of NaN: processor time / that of good requests", *times.values(), at_most=1.1)


def main(names=()):
    parts = {part.__name__: part for part in (loops, minilm, resnet, stalls)}
    with in_another_process(our_listener) as pipe, asyncio.Runner() as runner:
        publisher = runner.run(Publisher(pipe.recv()).__aenter__())
        try:
            for name in names or parts:
                parts[name](runner.run, publisher, pipe)
        finally:
            runner.run(publisher.__aexit__(None, None, None))


if __name__ == "__main__":
    main(sys.argv[1:])
