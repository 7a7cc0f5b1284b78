"""Pairing names: by the user's word, and between PyTorch and ONNX."""

import numpy as np
import pytest

from dbgstream._core.events import Name
from dbgstream._diagnose.diff import diff
from tests.store.builders import record, tensor


def run_of(run, *entries):
    """Entries are a name, a kind and a value; with None for a value, it is only declared."""
    names = [Name(name, kind=kind, run=run) for name, kind, _ in entries]
    return names + [tensor(name, v, run=run) for name, _, v in entries if v is not None]


def paired(result):
    return {layer.name: layer.name_b for layer in result.layers}


def test_the_user_pairs_names(tmp_path):
    a = run_of("a", ("bert.x", "", 1.0), ("fc", "", 2.0), ("dense", "", 3.0))
    b = run_of("b", ("x", "", 1.0), ("dense", "", 2.0))
    result = diff(record(tmp_path, a, b), pairs={"bert.*": "*", "fc": "dense"})
    assert paired(result) == {"bert.x": "x", "fc": "dense"}
    assert (result.verdict, result.only_a, result.caveats) == ("unverified", ("dense",), ())


def test_a_pair_that_matches_nothing_is_reported(tmp_path):
    recording = record(tmp_path, run_of("a", ("fc", "", 1.0)), run_of("b", ("fc", "", 1.0)))
    assert diff(recording, pairs={"cf": "dense"}).caveats == (
        "No tensor of A matches 'cf', so its pairing was not used.",
    )


@pytest.fixture
def exported(tmp_path):
    torch = run_of(
        "torch",
        ("stage.0.conv", "Conv2d", 0.5),
        ("stage.0.bn", "BatchNorm2d", 1.0),
        ("stage.0.relu", "ReLU", 2.0),
        ("stage.0.relu_2", "Linear", 3.0),
        ("stage.0.drop", "Dropout", 3.0),
        ("stage.0.relu", "ReLU", 4.0),
        ("layers.1.attn/0", "Attention", np.zeros(3)),
        ("layers.1.attn/1", "Attention", 6.0),
        ("head", "Linear", 8.0),
    )
    onnx = run_of(
        "onnx",
        ("/stage/stage.0/conv/Conv", "Conv", 1.0),
        ("/stage/stage.0/relu/Relu", "Relu", 2.0),
        ("/stage/stage.0/relu_2/MatMul", "MatMul", 2.5),
        ("/stage/stage.0/relu_2/Add", "Add", 3.0),
        ("/stage/stage.0/relu_1/Relu", "Relu", 4.0),
        ("/layers.1/attn/MatMul", "MatMul", 6.0),
        ("/layers.1/attn/Constant_3", "Constant", 0.0),
        ("/head/MatMul", "MatMul", 7.0),
        ("/head/Add", "Add", None),
    )
    return record(tmp_path, torch, onnx)


def test_a_module_is_its_last_onnx_node(exported):
    result = diff(exported)
    assert (result.verdict, result.compared) == ("unverified", 5)
    assert paired(result) == {
        "stage.0.bn": "/stage/stage.0/conv/Conv",
        "stage.0.relu": "/stage/stage.0/relu/Relu",
        "stage.0.relu_2": "/stage/stage.0/relu_2/Add",
        "layers.1.attn/1": "/layers.1/attn/MatMul",
    }
    assert result.only_a == ("stage.0.conv", "stage.0.drop", "layers.1.attn/0", "head")
    assert "/head/MatMul" in result.only_b


def test_onnx_may_be_the_first_side(exported):
    result = diff(exported, run_a="onnx", run_b="torch")
    assert (result.verdict, result.compared, result.caveats) == ("unverified", 5, ())
    assert paired(result)["/stage/stage.0/relu_1/Relu"] == "stage.0.relu"


def test_a_renamed_module_finds_its_node(tmp_path):
    a, b = run_of("a", ("bert.fc", "Linear", 1.0)), run_of("b", ("/fc/Gemm", "Gemm", 2.0))
    recording = record(tmp_path, a, b)
    assert diff(recording).verdict == "incomparable"
    assert "'bert.fc' ('/fc/Gemm' in B)" in diff(recording, pairs={"bert.*": "*"}).summary


@pytest.mark.parametrize(
    ("last", "nodes", "expected"),
    [
        ("norm", ["/norm/Mul"], {"norm": "y", "output": "y"}),
        ("fc", [], {"fc": "y", "output": "y"}),
    ],
)
def test_an_output_of_the_graph_finds_its_module(tmp_path, last, nodes, expected):
    torch = run_of("torch", ("act", "", 1.0), (last, "", 3.0), ("output", "", 3.0))
    onnx = run_of("onnx", ("/act/Relu", "", 1.0), *((node, "", 2.0) for node in nodes))
    onnx += [Name("y", inputs=(onnx[-1].name,), run="onnx"), tensor("y", 3.1, run="onnx")]
    result = diff(record(tmp_path, torch, onnx))
    assert paired(result) == {"act": "/act/Relu"} | expected
    assert result.first.name == last


@pytest.mark.parametrize("onnx_first", [False, True])
def test_an_output_of_the_wrong_shape_parts_the_sides(tmp_path, onnx_first):
    torch = run_of("torch", ("fc", "Linear", np.ones((5, 4))), ("output", "Net", np.ones(4)))
    onnx = [
        Name("/fc/Add", kind="Add", run="onnx"),
        Name("y", kind="ReduceMean", inputs=("/fc/Add",), run="onnx"),
        tensor("/fc/Add", np.ones((5, 4)), run="onnx"),
        tensor("y", np.ones(5), run="onnx"),
    ]
    result = diff(record(tmp_path, *([onnx, torch] if onnx_first else [torch, onnx])))
    assert (result.verdict, {result.first.name, result.first.name_b}) == (
        "diverged",
        {"output", "y"},
    )


def test_a_loss_is_not_paired_with_the_logits_of_the_export(tmp_path):
    torch = run_of("torch", ("fc", "Linear", np.ones((5, 4))), ("output", "Net", np.ones(())))
    onnx = [
        Name("/fc/Add", kind="Add", run="onnx"),
        Name("y", kind="Flatten", inputs=("/fc/Add",), run="onnx"),
        tensor("/fc/Add", np.ones((5, 4)), run="onnx"),
        tensor("y", np.ones(20), run="onnx"),
    ]
    result = diff(record(tmp_path, torch, onnx))
    assert (result.verdict, result.only_a) == ("unverified", ("output",))
