"""tfdbg's messages for Google's protobuf, from field numbers typed here and not from protos/."""

import json
from types import SimpleNamespace

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_SCHEMA = {
    "Event": "1 wall_time double, 2 step int64, 3 file_version string, 4 graph_def bytes,"
    "5 summary Summary, 6 log_message Log",
    "Log": "1 level int32, 2 message string",
    "Summary": "1 value Value*",
    "Value": "1 tag string, 7 node_name string, 8 tensor Tensor, 9 metadata Metadata",
    "Metadata": "1 plugin_data Plugin, 2 display_name string",
    "Plugin": "1 plugin_name string, 2 content bytes",
    "Tensor": "1 dtype int32, 2 tensor_shape Shape, 3 version_number int32, 4 tensor_content bytes,"
    "5 float_val float*, 7 int_val int32*, 8 string_val bytes*, 10 int64_val int64*,"
    "11 bool_val bool*, 12 dcomplex_val double*, 13 half_val int32*",
    "Shape": "2 dim Dim*",
    "Dim": "1 size int64, 2 name string",
    "Reply": "1 changes Change*, 2 tensor Tensor",
    "Change": "1 state int32, 2 node_name string, 3 output_slot int32, 4 debug_op string",
    "Graph": "1 node Node*",
    "Node": "1 name string, 2 op string, 3 input string*, 4 device string, 5 attr Attr*",
    "Attr": "1 key string, 2 value AttrValue",
    "AttrValue": "2 s bytes, 5 b bool",
}


def _build():
    file = descriptor_pb2.FileDescriptorProto(name="tfdbg.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, label, kind in map(str.split, fields.split(",")):
            field = message.field.add(name=label, number=int(number))
            field.label = field.LABEL_REPEATED if kind.endswith("*") else field.LABEL_OPTIONAL
            if (kind := kind.rstrip("*")) in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


pb = SimpleNamespace(**_build())
DISABLED, READ_ONLY, READ_WRITE = 1, 2, 3


def tensor(name, content=b"", shape=None, *, dtype=1, chunk=(0, 1), time=1e15, **fields):
    """An event as TensorFlow makes it. By default `content` is a vector of float32."""
    content = content if isinstance(content, bytes) else np.float32(content).tobytes()
    dims = [pb.Dim(size=size) for size in ([len(content) // 4] if shape is None else shape)]
    event = pb.Event(wall_time=time)
    value = event.summary.value.add(tag=name, node_name=f"{name}:0:DebugIdentity")
    value.tensor.MergeFrom(
        pb.Tensor(dtype=dtype, tensor_shape=pb.Shape(dim=dims), tensor_content=content, **fields)
    )
    where = {"device": "cpu", "outputSlot": 0, "numChunks": chunk[1], "chunkIndex": chunk[0]}
    value.metadata.plugin_data.plugin_name = "debugger"
    value.metadata.plugin_data.content = json.dumps(where).encode()
    return event


def metadata(step=0, **more):
    data = {"global_step": -1, "session_run_index": step, "grpc_path": "", **more}
    return pb.Event(wall_time=1e15, log_message=pb.Log(message=json.dumps(data)))


def graph(*names, gated=True):
    nodes = pb.Graph()
    for name in names:
        nodes.node.add(name=name, op="Const")
        node = nodes.node.add(name=f"__dbg_{name}:0_0_DebugIdentity", op="DebugIdentity")
        node.attr.add(key="gated_grpc").value.b = gated
    return pb.Event(wall_time=1e15, graph_def=b"1,cpu,1|0|1|" + nodes.SerializeToString())


def reply(**states):
    changes = [
        pb.Change(state=state, node_name=name, debug_op="DebugIdentity")
        for name, state in states.items()
    ]
    return pb.Reply(changes=changes)
