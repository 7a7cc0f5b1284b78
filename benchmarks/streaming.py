"""Tensors from one process to another, each delivered as an ndarray, beside TensorFlow's own."""

import asyncio
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

import numpy as np

import dbgstream

from .harness import interleave, ratio

MIB = 1 << 20
# Bytes a tensor; tensors a round for TensorFlow's publisher and for ours; then the targets.
SIZES = {
    "256 B": (256, 1500, 40_000, {"ours": 20, "tensorflow to ours": 2}),
    "1 MiB": (MIB, 100, 400, {"ours": 4, "ours, TCP only": 1.2}),
    "16 MiB": (16 * MIB, 6, 24, {"ours": 5, "ours, TCP only": 2, "tensorflow to ours": 1}),
}


class Receiver:
    def __init__(self, process):
        self._process = process
        self.address = process.stdout.readline().strip()

    def rate(self, send, count, size):
        """Tensors a second, from the first send until the last has become an array."""
        print(count, file=self._process.stdin, flush=True)
        assert self._process.stdout.readline() == "ready\n"
        start = time.perf_counter()
        send(count, size)
        assert self._process.stdout.readline() == "done\n"
        return count / (time.perf_counter() - start)


@contextmanager
def started(kind):
    command = [sys.executable, "-m", "benchmarks.listening", kind]
    with subprocess.Popen(command, stdin=-1, stdout=-1, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def tensorflow_sender(url):
    """Its C++ publisher: a watched Identity in a v1 while loop."""
    import tensorflow.compat.v1 as tf
    from tensorflow.python.debug.lib import debug_utils

    tf.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        rounds, first = tf.placeholder(tf.int32, []), tf.placeholder(tf.float32, [None])
        _, last = tf.while_loop(
            lambda i, x: i < rounds,
            lambda i, x: (i + 1, tf.identity(x, name="watched")),
            (0, first),
            name="loop",
        )
    config = tf.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    config.graph_options.optimizer_options.opt_level = -1
    session, options = tf.Session(graph=graph, config=config), tf.RunOptions()
    debug_utils.add_debug_tensor_watch(options, "loop/watched", debug_urls=[url])
    return lambda count, size: session.run(last.op, {rounds: count, first: TENSORS[size]}, options)


def our_sender(stack, url, **options):
    runner = stack.enter_context(asyncio.Runner())
    publisher = dbgstream.Publisher(url, on_full="wait", **options)
    runner.run(publisher.__aenter__())
    stack.callback(lambda: runner.run(publisher.__aexit__(None, None, None)))

    async def send(count, size):
        await publisher.ready()
        tensor = TENSORS[size]
        for _ in range(count):
            await publisher.tap("watched", tensor)
        await publisher.flush()

    return lambda count, size: runner.run(send(count, size))


def blocking_sender(stack, url):
    publisher = stack.enter_context(dbgstream.connect_sync(url, on_full="wait"))

    def send(count, size):
        tensor = TENSORS[size]
        for _ in range(count):
            publisher.tap("watched", tensor)
        publisher.flush()

    return send


def socket_sender(stack, port):
    connection = stack.enter_context(socket.create_connection(("127.0.0.1", int(port))))

    def send(count, size):
        for _ in range(count):
            connection.sendmsg([size.to_bytes(8), TENSORS[size].data])

    return send


TENSORS = {size: np.random.default_rng(0).random(size // 4, "f") for size, *_ in SIZES.values()}


def main():
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    with ExitStack() as stack:
        processes = [stack.enter_context(started(k)) for k in ("ours", "tensorflow", "socket")]
        ours, theirs, plain = map(Receiver, processes)
        routes = {
            "tensorflow": (theirs, tensorflow_sender(theirs.address)),
            "tensorflow to ours": (ours, tensorflow_sender(ours.address)),
            "ours": (ours, our_sender(stack, ours.address)),
            "ours, blocking": (ours, blocking_sender(stack, ours.address)),
            "ours, TCP only": (ours, our_sender(stack, ours.address, shared_memory=False)),
            "raw socket": (plain, socket_sender(stack, plain.address)),
        }
        for title, (size, few, many, targets) in SIZES.items():
            rates = interleave(
                {
                    label: partial(
                        receiver.rate, send, few if "tensorflow" in label else many, size
                    )
                    for label, (receiver, send) in routes.items()
                },
                rounds=5,
            )
            for label in list(routes)[1:]:
                both = (_speed(median(rates[who]), size) for who in (label, "tensorflow"))
                ratio(
                    f"{title}: {label} / TensorFlow to itself",
                    rates[label],
                    rates["tensorflow"],
                    at_least=targets.get(label),
                    detail=" against ".join(both),
                )


def _speed(rate, size):
    return f"{rate:,.0f} a second" if size < MIB else f"{rate * size / 1e6:,.0f} MB/s"


if __name__ == "__main__":
    main()
