"""Crosses graphs to and from TensorFlow, and prints JSON: for each check, what went wrong."""

import asyncio
import json
import sys
import tempfile
import traceback
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.core.framework import kernel_def_pb2
from tensorflow.python.framework import convert_to_constants, kernels, op_def_registry

from dbgstream.graph import Executor, Graph, KernelDefBuilder, ops
from dbgstream.graph.model._registry import BUILT_IN, layers_of
from tests.graph.tensorflow_cases import CASES, floats

v1 = tf.compat.v1
SCRATCH = tempfile.TemporaryDirectory()
PATH = Path(SCRATCH.name, "graph.pb")
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float32": 2e-5, "float64": 1e-12}
ops_seen = set()


def run_in_tensorflow(graph_def, fetches, feeds=None):
    # Unoptimized, so that each op's own kernel gives the answer.
    config = v1.ConfigProto()
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Graph().as_default(), v1.Session(config=config) as session:
        tf.import_graph_def(graph_def, name="")
        return session.run(fetches, feeds)


def assert_same(names, found, expected):
    for name, ours, theirs in zip(names, found, expected, strict=True):
        ours, theirs = (np.asarray(x, object if type(x) is bytes else None) for x in (ours, theirs))
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), (name, ours, theirs)
        if tolerance := TOLERANCES.get(ours.dtype.name):
            wide = ours.astype(float), theirs.astype(float)
            np.testing.assert_allclose(*wide, tolerance, tolerance, err_msg=name)
        else:
            np.testing.assert_array_equal(ours, theirs, name)


def compare_saved(graph, names, feeds):
    """Our results, after checking that TensorFlow gets the same from the file that we write."""
    results = asyncio.run(Executor(graph).run(names, feeds))
    graph.save(PATH)
    saved = v1.GraphDef.FromString(PATH.read_bytes())
    assert_same(names, results, run_in_tensorflow(saved, names, feeds))
    for name, result in zip(names, results, strict=True):
        assert tf.TensorShape(graph.tensor(name).shape).is_compatible_with(result.shape), name
    return results


def cross(graph_def, names, feeds=None):
    PATH.write_bytes(graph_def.SerializeToString())
    graph = Graph.load(PATH)
    ops_seen.update(node.op for node in graph.nodes)
    expected = run_in_tensorflow(graph_def, names, feeds)
    assert_same(names, compare_saved(graph, names, feeds), expected)


def built_by_tensorflow(build):
    with tf.Graph().as_default() as graph:
        names = [tensor.name for tensor in tf.nest.flatten(build(tf))]
    cross(graph.as_graph_def(), names)


def frozen_keras_models():
    layers = tf.keras.layers
    image = [
        *(layers.Conv2D(4, 3, activation="relu"), layers.BatchNormalization()),
        *(layers.MaxPool2D(), layers.SeparableConv2D(5, 2, padding="same", activation="gelu")),
        *(layers.AveragePooling2D(2), layers.Flatten(), layers.Dropout(0.5)),
        *(layers.Dense(8), layers.LayerNormalization(), layers.Dense(3, "softmax")),
    ]
    for shape, stack in (((12, 12, 3), image), ((6, 3), [layers.LSTM(4), layers.Dense(2)])):
        model = tf.keras.Sequential([layers.Input(shape), *stack])
        traced = tf.function(model, autograph=False).get_concrete_function(
            tf.TensorSpec((None, *shape))
        )
        for lowered in (True, False):
            frozen = convert_to_constants.convert_variables_to_constants_v2(traced, lowered)
            feeds = {frozen.inputs[0].name: floats(2, *shape)}
            cross(frozen.graph.as_graph_def(), [frozen.outputs[0].name], feeds)


def loops_built_here():
    graph = Graph()
    n, scale = graph.placeholder("n", "int32", ()), graph.constant(1.5)

    def outer(i, total):
        def add(j, x):
            return j + 1, ops.cond(ops.equal(j % 2, 0), lambda: x * scale, lambda: 1.0)

        with graph.control_dependencies([scale]):
            inner = ops.while_loop(lambda j, _: j < i, add, [graph.constant(0), total], name="in")
        return i + 1, inner[1] + scale

    outputs = ops.while_loop(lambda i, _: i < n, outer, [graph.constant(0), 1.0], name="out")
    for count in (0, 1, 6):
        compare_saved(graph, [output.name for output in outputs], {"n:0": count})


def ops_are_declared_as_in_tensorflow():
    for name, ours in layers_of(BUILT_IN)[0].ops.items():
        theirs = op_def_registry.get(name)
        assert {attr.name for attr in theirs.attr} == set(ours.attrs), name
        assert len(theirs.input_arg) == len(ours.inputs), name
        if len(ours.outputs) > 1:
            assert [x.name for x in theirs.output_arg] == [x.name for x in ours.outputs], name
        for attr in theirs.attr:
            default, kind = ours.attrs[attr.name].default, attr.default_value.WhichOneof("value")
            if kind in ("i", "f", "b", "s", "type"):
                ours_as_theirs = {"s": str.encode, "type": tf.as_dtype, "f": np.float32}
                converted = ours_as_theirs.get(kind, int)(default)
                assert converted == getattr(attr.default_value, kind), (name, attr.name)


def kernel_defs_equal_tensorflows():
    compared = 0
    for op in ("MatMul", "ConcatV2", "Shape", "Sum", "Switch", "Cast", "MaxPool", "BatchDataset"):
        for theirs in kernels.get_registered_kernels_for_op(op).kernel:
            builder = KernelDefBuilder(op).device(theirs.device_type).priority(theirs.priority)
            for constraint in theirs.constraint:
                allowed = [tf.as_dtype(code).name for code in constraint.allowed_values.list.type]
                builder.type_constraint(constraint.name, allowed)
            for arg in theirs.host_memory_arg:
                builder.host_memory(arg)
            ours = bytes(builder.label(theirs.label).build())
            assert kernel_def_pb2.KernelDef.FromString(ours) == theirs
            compared += 1
    assert compared > 100


def every_op_was_compared():
    assert set(layers_of(BUILT_IN)[0].ops) - ops_seen == set()


def problem(check, *arguments):
    try:
        check(*arguments)
    except Exception:
        return traceback.format_exc(-2)[-1500:]
    return None


if __name__ == "__main__":
    with SCRATCH:
        report = {name: problem(built_by_tensorflow, build) for name, build in CASES.items()}
        report |= {name: problem(globals()[name]) for name in sys.argv[1:]}
    json.dump(report, sys.stdout)
