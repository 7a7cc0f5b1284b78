"""The receiving end of `streaming`: counts ndarrays, and prints a line after each round."""

import asyncio
import sys
import threading

import numpy as np


class Counter:
    """A round is `count` tensors, as told on standard input."""

    def __init__(self):
        self.left = 0

    def follow_input(self):
        for line in sys.stdin:
            self.left = int(line)
            print("ready", flush=True)

    def add(self, value):
        assert type(value) is np.ndarray
        self.left -= 1
        if not self.left:
            print("done", flush=True)


async def ours(counter):
    import dbgstream

    async with dbgstream.Listener(port=0, rules=[dbgstream.Rule("*", "values")]) as listener:
        async with listener.subscribe("*", on_full="wait") as events:
            print(listener.url, flush=True)
            async for event in events:
                counter.add(event.value)


def tensorflow(counter):
    from concurrent.futures import ThreadPoolExecutor

    import grpc
    from tensorflow.python.debug.lib import debug_data, debug_service_pb2_grpc, grpc_debug_server

    class Handler(grpc_debug_server.EventListenerBaseStreamHandler):
        def __init__(self):
            pass

        def on_core_metadata_event(self, event):
            pass

        def on_graph_def(self, graph_def, device_name, wall_time):
            pass

        def on_value_event(self, event):
            counter.add(debug_data.load_tensor_from_event(event))

    # Its own `run_server` would bind every interface.
    server = grpc.server(ThreadPoolExecutor(10), options=[("grpc.max_receive_message_length", -1)])
    servicer = grpc_debug_server.EventListenerBaseServicer(0, Handler)
    debug_service_pb2_grpc.add_EventListenerServicer_to_server(servicer, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(f"grpc://127.0.0.1:{port}", flush=True)
    server.wait_for_termination()


def raw_socket(counter):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as server:
        print(server.getsockname()[1], flush=True)
        reader = server.accept()[0].makefile("rb")
        while size := int.from_bytes(reader.read(8)):
            counter.add(np.frombuffer(reader.read(size), np.float32))


if __name__ == "__main__":
    tally = Counter()
    threading.Thread(target=tally.follow_input, daemon=True).start()
    if sys.argv[1] == "ours":
        asyncio.run(ours(tally))
    else:
        {"tensorflow": tensorflow, "socket": raw_socket}[sys.argv[1]](tally)
