"""With `compiled_watches`, compiled modules send what they would send eagerly."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, Later, models, nn, torch

utilities = Later("torch._dynamo.utils")
pytestmark = [
    pytest.mark.peer("torch"),
    pytest.mark.filterwarnings("ignore:`torch.jit.script_method` is deprecated"),
    # The compiler hides this one of its own, but not once it is an error.
    pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf"),
]


@pytest.fixture(autouse=True)
def fresh_compiler(rig):
    if torch.torch_version.TorchVersion(torch.version.__version__) < "2.13":
        with pytest.raises(dbgstream.Unsupported, match="compiled watches do not work"):
            rig.attach(models.mlp(), compiled_watches=True)
        pytest.skip("this PyTorch is refused")
    yield
    torch.compiler.reset()


def graphs():
    return utilities.counters["stats"]["unique_graphs"]


def sent(rig, run, x, pattern="*"):
    """The outputs and their gradients in one pass."""
    rig.dbg.step()
    rule = rig.watch(pattern)
    run(x).square().sum().backward()
    rig.unwatch(rule)
    events = rig.events(step=rig.dbg.current_step)
    events = [e for e in events if not any(w in e.name for w in ("weight", "bias", "input"))]
    values = {(event.name, event.slot, event.iteration): event.value for event in events}
    assert len(values) == len(events)
    return values


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        np.testing.assert_allclose(found[key], value, rtol=1e-4, atol=1e-5, err_msg=str(key))


@pytest.mark.parametrize("form", ["module", "function", "blocks", "inductor"])
def test_outputs_and_gradients_are_those_of_the_eager_model(rig, form):
    model, x = models.mlp() if form == "inductor" else models.Net().eval(), models.batch()
    rig.attach(model, compiled_watches=True)
    expected = sent(rig, model, x)
    options = {"backend": "inductor" if form == "inductor" else "aot_eager", "fullgraph": True}
    if form == "blocks":
        run = model
        for block in model.blocks:
            block.compile(**options)
    else:
        target = (lambda x: model(x)) if form == "function" else model
        run = torch.compile(target, **options)
    for _ in range(2):
        before = len(rig.events())
        run(x).sum().backward()
        assert len(rig.events()) == before
        assert_alike(sent(rig, run, x), expected)
    assert graphs() == 1


def test_containers_repeated_calls_and_graph_breaks(rig):
    graph_break = Later("torch._dynamo").graph_break

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.nested = nn.Linear(4, 4), models.UsesKeywords()
            self.broken = models.Apply(lambda x: (graph_break(), x * 2)[1])

        def forward(self, x):
            return self.nested(self.broken(self.twice(self.twice(x))).sigmoid() + 1)

    model, x = Model(), torch.rand(4)
    rig.attach(model, compiled_watches=True)
    found = sent(rig, torch.compile(model, backend="aot_eager"), x)
    assert ("twice/grad", 0, 1) in found
    assert ("nested.inner/box/0/item", 0, 0) in found
    assert_alike(found, sent(rig, model, x))


def test_a_pause_in_compiled_code_says_that_it_cannot_edit(rig):
    model, x = models.mlp(), models.batch()
    rig.attach(model, compiled_watches=True)
    run = torch.compile(model, backend="eager", fullgraph=True)
    plain = run(x)
    with ThreadPoolExecutor(1) as pool, rig.entered(rig.listener.breakpoints("act")) as pauses:
        running = pool.submit(run, x)
        pause = rig.next_pause(pauses)
        assert "inside compiled code" in pause.read_only
        rig.call(pause.resume)
        assert torch.equal(running.result(DEADLINE), plain)
    assert torch.equal(rig.edit("act", lambda: model(x), np.zeros_like)[0, 0], model.b.bias)


def test_checkpoints_the_trap_and_an_export_are_unharmed(rig):
    model, x = models.Net(reentrant=False).eval(), models.batch()
    twin = copy.deepcopy(model)
    twin(x).square().sum().backward()
    rig.attach(model, compiled_watches=True, trap=True)
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert ("head/grad", 0, 0) in sent(rig, run, x)
    torch.testing.assert_close(model.first.weight.grad, twin.first.weight.grad)
    assert "nor has a checkpoint" in rig.notices()[-1]
    rig.attach(small := models.mlp(), prefix="small")
    assert "dbgstream." not in torch.export.export(small, (x,), strict=True).graph_module.code


def test_without_the_flag_the_notice_names_it(rig):
    rig.attach(model := models.mlp())
    rig.watch("act")
    torch.compile(model, backend="eager")(models.batch())
    assert "--compiled-watches" in rig.notices()[-1]
