"""What a `Peer` runs. Nothing here knows dbgstream."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue
from types import SimpleNamespace

import grpc
import numpy as np
import tensorflow as tf
from tensorflow.core.debug import debug_service_pb2
from tensorflow.python.debug.lib import (
    debug_data,
    debug_service_pb2_grpc,
    debug_utils,
    grpc_debug_server,
    source_remote,
)
from tensorflow.python.debug.wrappers import grpc_wrapper

v1 = tf.compat.v1
now = SimpleNamespace()


def _session(graph):
    config = v1.ConfigProto(device_count={"CPU": 2}, inter_op_parallelism_threads=8)
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = v1.OptimizerOptions.L0
    return v1.Session(graph=graph, config=config)


def _options(graph, url, ops="DebugIdentity", only=None):
    options = v1.RunOptions()
    debug_utils.watch_graph(options, graph, ops, url, node_name_regex_allowlist=only)
    return options


# TensorFlow as the client.


def build(url, gated=True, width=0):
    """out = log(dense/sum) and dense/sum = 2x + 1, with `width` branches beside them."""
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, name="x")
        double = tf.add(x, x, name="dense/double")
        with tf.device("/cpu:1"):
            total = tf.add(double, 1.0, name="dense/sum")
        now.fetches = [tf.math.log(total, name="out")]
        now.fetches += [tf.negative(x, name=f"branch/{n}") for n in range(width)]
    now.session = _session(graph)
    now.options = _options(graph, url, f"DebugIdentity(gated_grpc={gated})", r"[a-z/0-9]+$")


def run(x=1.0, step=-1):
    now.options.debug_options.global_step = step
    return now.session.run(now.fetches, {"x:0": x}, now.options)[0]


def run_around_another(url):
    """A second run starts and ends inside the first, and closes the stream that they share."""

    def inner():
        return session.run(other, options=options)

    with tf.Graph().as_default() as graph:
        other = tf.constant(2.0, name="inner")
        outer = tf.negative(tf.numpy_function(inner, [], tf.float32), name="outer")
    session = _session(graph)
    options = _options(graph, url, "DebugIdentity(gated_grpc=true)", "inner|outer")
    return session.run(outer, options=options)


def run_wrapped(wrapper, address, x):
    with tf.Graph().as_default() as graph:
        out = tf.square(tf.constant(x, name="x"), name="out")
    # It asks the user about Ctrl-C, and takes over that signal.
    grpc_wrapper.register_signal_handler = lambda: None
    with _session(graph) as session:
        return getattr(grpc_wrapper, wrapper)(session, address).run(out)


def run_values(url, values, ops="DebugIdentity"):
    """Publishes each value under its key, in one run."""
    options, feeds, fetches = v1.RunOptions(), {}, []
    with tf.Graph().as_default() as graph:
        for name, value in values.items():
            fed = v1.placeholder(tf.as_dtype(value.dtype))
            feeds[fed] = value
            fetches.append(tf.identity(fed, name=name).op)
            debug_utils.add_debug_tensor_watch(options, name, 0, ops, url)
    with _session(graph) as session:
        session.run(fetches, feeds, options)


def run_past_the_limits(url):
    with tf.Graph().as_default() as graph:
        deep = tf.reshape(7.0, [1] * 65, name="deep")
        out = tf.reduce_sum(tf.negative(deep, name="n" * 5000), list(range(65)), name="out")
    with _session(graph) as session:
        return session.run(out, options=_options(graph, url, only="(deep|n+|out)$"))


def run_large(url):
    """A 7 MB traceback, 7 MB of source, a 7 MB graph and a 64 MB tensor."""
    with tf.Graph().as_default() as graph:
        table = tf.constant(np.arange(1_750_000, dtype="f4"), name="table")
        big = tf.add(tf.range(16_000_000), tf.cast(table[1], tf.int32), name="big")
    source_remote._send_call_tracebacks(
        [url], [("f.py", 1, "f", "x" * 7_000_000)], send_source=False, graph=graph
    )
    with _session(graph) as session:
        session.run(big.op, options=_options(graph, url, only="big$"))


def send_sources(url, size):
    files = debug_service_pb2.tensorflow_dot_core_dot_protobuf_dot_debug__pb2.DebuggedSourceFiles()
    files.source_files.add(file_path="model.py", lines=["x" * 1000] * (size // 1000))
    with grpc.insecure_channel(url.removeprefix("grpc://")) as channel:
        debug_service_pb2_grpc.EventListenerStub(channel).SendSourceFiles(files, timeout=100)
    return files.ByteSize()


def eager(url, name, values, op="DebugIdentity", traced=False):
    def publish(value):
        where = {"tensor_name": f"{name}:0", "debug_urls": [url], "device_name": "cpu"}
        return getattr(tf.raw_ops, op)(input=value, **where)

    function = tf.function(publish) if traced else publish
    return [function(tf.constant(value)).numpy() for value in values]


# TensorFlow as the server, and as the reader of dumps.


def _loaded(value):
    """An array, or whether TensorFlow takes a tensor that has none for initialized."""
    return value if isinstance(value, np.ndarray) else value.initialized


class _Handler(grpc_debug_server.EventListenerBaseStreamHandler):
    def __init__(self):
        pass

    def on_core_metadata_event(self, event):
        now.seen.metadata.append(json.loads(event.log_message.message))

    def on_graph_def(self, graph_def, device_name, wall_time):
        now.seen.graphs[device_name.decode()] = {n.name: n.op for n in graph_def.node}

    def on_value_event(self, event):
        value = event.summary.value[0]
        if value.tag == "poison":
            raise ValueError("no poison, please")
        now.seen.tensors.append(
            (value.node_name, _loaded(debug_data.load_tensor_from_event(event)))
        )
        if (value.tag, 0, "DebugIdentity") in now.listener.breakpoints:
            now.held.put(value.tag)
            assert now.release.acquire(timeout=100)
            return debug_service_pb2.EventReply()
        return None


def serve():
    """On a grpcio server with its default limit of 4 MiB a message. Returns the URL."""
    if hasattr(now, "server"):
        now.server.stop(0).wait()
    now.seen = SimpleNamespace(metadata=[], graphs={}, tensors=[])
    now.held, now.release = Queue(), threading.Semaphore(0)
    now.listener = grpc_debug_server.EventListenerBaseServicer(0, _Handler)
    now.server = grpc.server(ThreadPoolExecutor(10))
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(now.listener, now.server)
    port = now.server.add_insecure_port("127.0.0.1:0")
    now.server.start()
    return f"grpc://127.0.0.1:{port}"


def seen():
    now.seen.gated = {tuple(watch) for watch in now.listener.gated_grpc_debug_watches()}
    return now.seen


def watch(name, breakpoint=False):
    now.listener.request_watch(name, 0, "DebugIdentity", breakpoint)


def unwatch(name):
    now.listener.request_unwatch(name, 0, "DebugIdentity")


def wait_held():
    return now.held.get(timeout=100)


def release():
    now.release.release()


def load_dump(root, validate=True):
    dump = debug_data.DebugDumpDir(str(root), validate=validate)
    return SimpleNamespace(
        tensors=[(d.watch_key, _loaded(d.get_tensor())) for d in dump.dumped_tensor_data],
        devices=dump.devices(),
        nodes=dump.nodes() if dump.loaded_partition_graphs() else None,
        fetches=[run.output_names for run in dump.core_metadata] if dump._core_metadata else [],
    )
