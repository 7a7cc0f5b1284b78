"""Real models, recorded through the PyTorch adapter and the executor."""

import copy

import numpy as np
import pytest

import dbgstream
from dbgstream.graph import Executor, Graph

SENTENCES = ["A debugger for tensors.", "Two runs part at some layer, and we want to know which."]
minilm_peers = pytest.mark.peer("torch", "transformers")


@pytest.fixture(scope="module")
def minilm():
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    inputs = AutoTokenizer.from_pretrained(name)(SENTENCES, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(name).eval(), dict(inputs)


@pytest.fixture
def record(dbg_listener):
    """Runs `program(model)` with the outputs watched, and their gradients if it has any."""
    from dbgstream.torch import attach

    def record(run, model, program, **options):
        with dbgstream.connect_sync(run=run, on_full="wait") as dbg:
            dbg.ready()
            with attach(model, dbg, **options):
                program(model)
            dbg.flush()

    return record


def outputs_of(model):
    """Rules for everything but the parameters, which would be most of the bytes."""
    names = [name or "output" for name, _ in model.named_modules()]
    return [pattern for name in names for pattern in (name, f"{name}/*")]


def forward_and_backward(model, inputs):
    model(**inputs).last_hidden_state.float().mean(1)[:, ::3].square().sum().backward()


def seen_by_plain_hooks(model, inputs):
    """The outputs that are single tensors, and their gradients."""
    import torch

    names, seen = {module: name for name, module in model.named_modules()}, {}

    def keep(module, args, output):
        if isinstance(output, torch.Tensor):
            name = names[module]
            seen[name] = output.detach().double()
            output.register_hook(lambda grad: seen.update({f"{name}/grad": grad.double()}))

    for module in names:
        module.register_forward_hook(keep)
    forward_and_backward(model, inputs)
    return seen


def errors_of_bfloat16(model, inputs):
    """They depend on the kernels that PyTorch picks for this processor."""
    exact = seen_by_plain_hooks(copy.deepcopy(model), inputs)
    rounded = seen_by_plain_hooks(copy.deepcopy(model).bfloat16(), inputs)
    return {
        name: float((a - rounded[name]).norm() / max(a.norm(), rounded[name].norm()))
        for name, a in exact.items()
    }


@pytest.fixture
def compare(minilm, record, dbg_listener):
    """Records a changed copy of MiniLM, and compares it with the original."""
    model, inputs = minilm
    for pattern in outputs_of(model):
        dbg_listener.watch(pattern, mode="values")

    def program(model):
        forward_and_backward(model, inputs)

    def compare(run, change):
        changed = copy.deepcopy(model)
        change(changed)
        record(run, changed, program)
        return dbgstream.diff(dbg_listener.recording, run_a="float32", run_b=run)

    record("float32", copy.deepcopy(model), program)
    return compare


def epsilon(path, value):
    return lambda model: setattr(model.get_submodule(path), "eps", value)


def transpose(model):
    weight = model.encoder.layer[3].attention.self.key.weight
    weight.data = weight.data.T.contiguous()


@minilm_peers
@pytest.mark.dbgstream(watch=[])
def test_minilm_rounding_passes_and_planted_faults_are_blamed(minilm, compare):
    assert compare("again", lambda model: None).verdict == "identical"
    rounded = compare("bfloat16", lambda model: model.bfloat16())
    assert rounded.verdict == "rounding", rounded
    assert rounded.compared > 200 and not rounded.only_a
    expected = errors_of_bfloat16(*minilm)
    assert len(expected) > 150 and max(expected.values()) > 1e-3
    reported = {layer.name: layer.error for layer in rounded.layers if layer.name in expected}
    assert reported == pytest.approx(expected, rel=1e-4)
    first, deep = "embeddings.LayerNorm", "encoder.layer.3.output.LayerNorm"
    key = "encoder.layer.3.attention.self.key"
    faults = [
        (first, epsilon(first, 1e-6)),
        (deep, epsilon(deep, 1e-5)),
        (key, transpose),
        (first, lambda model: epsilon(first, 1e-4)(model.bfloat16())),
        (key, lambda model: transpose(model.bfloat16())),
    ]
    for number, (name, change) in enumerate(faults):
        result = compare(f"fault {number}", change)
        assert (result.verdict, result.first.name) == ("diverged", name), result


async def run_onnx(path, output, feeds):
    async with dbgstream.Publisher(run="onnx", on_full="wait") as publisher:
        await Executor(Graph.load(path), publisher).run([output], feeds)
        await publisher.flush()


@pytest.mark.peer("torch", "transformers", "onnx", "onnxruntime")
@pytest.mark.dbgstream(watch=["/*", "last_hidden_state"])
async def test_minilm_against_its_onnx_export(minilm, compare, dbg_listener):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    await run_onnx(path, "last_hidden_state", {k: v.numpy() for k, v in minilm[1].items()})
    recording = dbg_listener.recording
    result = dbgstream.diff(recording, run_a="float32", run_b="onnx")
    assert result.verdict == "rounding", result
    assert max(layer.error for layer in result.layers) < 1e-5
    # A module that returns a tuple is watched twice here: as `name/0`, and by its bare name.
    modules = {layer.name.partition("/")[0] for layer in result.layers}
    left_out = [name for name in result.only_a if "/grad" not in name]
    left_out = [name for name in left_out if name.partition(":")[0] not in modules]
    assert all("dropout" in name or "pooler" in name for name in left_out), left_out
    assert len(result.layers) >= 83
    compare("transposed", transpose)
    first = dbgstream.diff(recording, run_a="onnx", run_b="transposed").first
    assert (first.name, first.name_b) == (
        "/encoder/layer.3/attention/self/key/Add_output_0",
        "encoder.layer.3.attention.self.key",
    )


@pytest.mark.peer("torch", "onnx", "onnxruntime")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
async def test_an_export_with_folded_norms_and_a_shared_activation(record, dbg_listener, tmp_path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    relu = nn.ReLU()
    blocks = [nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3, eps=1), relu) for _ in range(2)]
    # This norm is folded into the convolution of another module.
    blocks += [nn.Sequential(nn.Tanh(), nn.Conv2d(3, 3, 1)), nn.BatchNorm2d(3, eps=1), nn.Sigmoid()]
    model, x = nn.Sequential(*blocks).eval(), torch.randn(2, 3, 9, 9)
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (x,), path, dynamo=False, input_names=["x"], output_names=["y"])
    record("torch", model, lambda model: model(x))
    await run_onnx(path, "y", {"x": x.numpy()})
    result = dbgstream.diff(dbg_listener.recording)
    assert result.verdict in ("identical", "rounding"), result
    paired = {layer.name for layer in result.layers}
    assert {"0.1", "0.2", "1.1", "0", "1", "3", "output"} <= paired
    assert {"2.1", "2"} <= {*result.only_a}


def as_dynamo_exports(model, path):
    """The nodes, names and metadata that torch 2.13 writes, without needing onnxscript."""
    import onnx

    scoped = [
        ("tanh = Tanh(x)", "pre pre.0"),
        ("getitem = Gemm<transB=1>(tanh, folded)", "bn"),
        ("linear = Gemm<transB=1>(getitem, first)", "first"),
        ("relu = Relu(linear)", "relu"),
        ("linear_1 = Gemm<transB=1>(relu, second)", "linear"),
        ("relu_1 = Relu(linear_1)", "relu"),
        ("sigmoid = Sigmoid(relu_1)", "cell"),
        ("sigmoid_1 = Sigmoid(sigmoid)", "cell"),
        ("neg = Neg(sigmoid_1)", ""),
    ]
    export = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> model (float[2, 9] x) => '
        f"(float[2, 9] neg, float[2, 9] sigmoid_1) {{ {' '.join(text for text, _ in scoped)} }}"
    )
    weights = {
        "folded": ("pre.1.weight", model.pre[1].weight / 2**0.5),
        "first": ("first.weight", model.first.weight),
        "second": ("linear.weight", model.linear.weight),
    }
    for name, value in weights.values():
        export.graph.initializer.append(onnx.numpy_helper.from_array(value.detach().numpy(), name))
    for node, (_, modules) in zip(export.graph.node, scoped, strict=True):
        node.input[:] = [weights.get(name, [name])[0] for name in node.input]
        scopes = ["", *modules.split(), node.output[0]]
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=str(scopes))
    onnx.save(export, path)


@pytest.mark.peer("torch", "onnx", "onnxruntime")
async def test_an_export_that_names_tensors_after_their_ops(record, dbg_listener, tmp_path):
    import torch
    from torch import nn

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.linear, inner = (nn.Linear(9, 9, bias=False) for _ in range(3))
            self.pre, self.bn = nn.Sequential(nn.Tanh(), inner), nn.BatchNorm1d(9, eps=1)
            self.relu, self.cell = nn.ReLU(), nn.Sigmoid()

        def forward(self, x):
            x = self.relu(self.linear(self.relu(self.first(self.bn(self.pre(x))))))
            x = self.cell(self.cell(x))
            return x, -x

    torch.manual_seed(0)
    model, x, recording = Model().eval(), torch.randn(2, 9), dbg_listener.recording
    as_dynamo_exports(model, tmp_path / "model.onnx")
    await run_onnx(tmp_path / "model.onnx", "neg", {"x": x.numpy()})
    record("torch", model, lambda model: model(x))
    result = dbgstream.diff(recording, run_a="torch", run_b="onnx")
    assert result.verdict in ("identical", "rounding"), result
    paired = {layer.name: layer.name_b for layer in result.layers}
    assert paired.pop("relu") in ("relu", "relu_1")  # the call with the larger error
    assert paired == {
        "pre.0": "tanh",
        "bn": "getitem",
        "first": "linear",
        "linear": "linear_1",
        "output/0": "sigmoid_1",
        "output/1": "neg",
        "first.weight": "first.weight",
        "linear.weight": "linear.weight",
    }
    assert result.compared == 10
    model.linear.weight.data = model.linear.weight.data.T.contiguous()
    record("transposed", model, lambda model: model(x))
    for pattern, blamed in [("*", "linear.weight"), ("*_1", "linear_1")]:
        result = dbgstream.diff(recording, run_a="onnx", run_b="transposed", pattern=pattern)
        assert result.first.name == blamed


@pytest.mark.peer("torch")
def test_training_with_adam_parts_only_at_the_planted_step(record, dbg_listener):
    import torch

    torch.manual_seed(0)
    original = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    batches = np.random.default_rng(0).normal(size=(8, 2, 4, 16, 32))

    def train(run, dtype, fault=None):
        model = copy.deepcopy(original).to(dtype)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)

        def program(model):
            for step, (x, y) in enumerate(torch.tensor(batches, dtype=dtype)):
                model.norm2.eps = 0.5 if step == fault else 1e-5
                optimizer.zero_grad()
                (model(x) - y).square().mean().backward()
                optimizer.step()

        record(run, model, program, optimizer=optimizer)
        return run

    train("float32", torch.float32)
    for dtype in (torch.float64, torch.bfloat16):
        run = train(str(dtype), dtype)
        result = dbgstream.diff(dbg_listener.recording, run_a="float32", run_b=run)
        assert (result.verdict, result.steps >= 8) == ("rounding", True), result
    run = train("faulty", torch.float64, fault=5)
    first = dbgstream.diff(dbg_listener.recording, run_a="float32", run_b=run).first
    assert (first.name, first.step) == ("norm2", 5)
