"""Jobs that test their loss, and so never call `backward()` on a bad one."""

import copy
import math
import pickle

import pytest

from tests.torch.support import blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")

GUARDS = {
    "isfinite": lambda loss: not loss.isfinite(),
    "torch.isnan": lambda loss: torch.isnan(loss).any(),
    "torch.isfinite": lambda loss: not torch.isfinite(loss),
    "item": lambda loss: math.isnan(loss.item()),
    "float": lambda loss: math.isnan(loss),
}


@pytest.fixture
def job(rig):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rig.attach(model, optimizer=optimizer, trap=True)
    return model, optimizer


@pytest.mark.filterwarnings("ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("batches", [3, 6], ids=["stops", "goes on"])
@pytest.mark.parametrize("guard", GUARDS)
def test_a_nan_target_is_found_though_the_job_skips_the_backward_pass(rig, job, guard, batches):
    model, optimizer = job
    for number in range(batches):
        x, target = models.batch(), torch.full((3, 5, 2), math.nan if number == 2 else 0.0)
        loss = nn.functional.mse_loss(model(x), target)
        if GUARDS[guard](loss):
            bad_batch = x
            continue
        loss.backward()
        optimizer.step()
    assert blamed(rig.why()) == (2, "input", "forward", "data")
    assert len(rig.notes("trap")) == 1
    assert (rig.value("input/0") == bad_batch.numpy()).all()


def test_a_nan_that_is_only_logged_is_no_alarm(rig, job):
    def loss_of(step, output):
        assert math.isnan(output[output > 100].mean().item())
        return output.square().mean()

    models.train(*job, 2, loss_of=loss_of)
    assert rig.why() is None


def test_the_model_is_still_blamed_for_a_nan_that_the_guard_finds(rig, job):
    model, _ = job
    model.act = models.Apply(models.log_of_negative)
    assert model(models.batch()).sum().isnan()
    assert blamed(rig.why()) == (0, "act", "forward", "nan")
    assert len(rig.notes("trap")) == 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_code_after_the_model_works_as_ever_while_it_is_recorded(rig):
    x = torch.tensor([0, math.nan, math.inf], requires_grad=True)
    function, expected = models.nonfinite, [False, True, True]

    def graphs():
        torch.compiler.reset()
        backend = models.CountingBackend()
        assert torch.compile(function, backend=backend, fullgraph=True)(x).tolist() == expected
        return backend.graphs

    with rig.attach(model := models.mlp(), trap=True):
        with torch.device("cpu"):
            model(models.batch())
        with torch.device("meta"):
            assert torch.ones(1).is_meta
        assert torch.overrides.has_torch_function([x]) and not torch.ones(1).is_meta
        assert pickle.loads(pickle.dumps(x)).shape == copy.deepcopy(x).shape
        for convert in (torch.jit.script, torch.fx.symbolic_trace, torch.vmap):
            assert convert(function)(x).tolist() == expected
        attached = graphs()
    assert not torch.overrides.has_torch_function([x])
    assert graphs() == attached
