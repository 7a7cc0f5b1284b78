"""The trap reads no weights after an update that cannot spoil them. It must after any other."""

import copy
import math

import pytest

from tests.torch.support import nn, torch

pytestmark = pytest.mark.peer("torch")

LATE = 9  # between two routine reads


def through_data(model, optimizer, kept):
    model.weight.grad.data[0, 0] = math.nan


def through_a_kept_tensor(model, optimizer, kept):
    kept.div_(0)


def replaced(model, optimizer, kept):
    model.weight.grad = torch.full((2, 4), math.nan)


def clipped_to_nan(model, optimizer, kept):
    nn.utils.clip_grad_norm_(model.parameters(), math.nan)


def huge_rate(model, optimizer, kept):
    optimizer.param_groups[0]["lr"] = math.inf


def nan_rate(model, optimizer, kept):
    optimizer.param_groups[0]["lr"] = math.nan


def no_eps(model, optimizer, kept):
    optimizer.param_groups[0]["eps"] = 0.0


def hooked(model, optimizer, kept):
    optimizer.register_step_pre_hook(lambda *_: through_data(model, optimizer, kept))


def train(model, optimizer, before_update=None, before_step=None):
    for step in range(LATE + 1):  # no later step shows the fault
        if step == LATE and before_step:
            before_step()
        optimizer.zero_grad(set_to_none=False)
        kept = model.weight.grad
        x = torch.randn(8, 4) * torch.tensor([1.0, 1, 1, 0])  # some gradients are exactly 0
        model(x).square().mean().backward()
        if step == LATE and before_update:
            before_update(model, optimizer, kept)
        optimizer.step()


@pytest.mark.parametrize(
    "spoil",
    [
        *(through_data, through_a_kept_tensor, replaced, clipped_to_nan),
        *(huge_rate, nan_rate, no_eps, hooked),
    ],
)
def test_a_late_update_that_spoils_the_weights_is_found_in_its_step(rig, trapped, spoil):
    model = nn.Linear(4, 2)
    _, optimizer = trapped(model, torch.optim.Adam(model.parameters()))
    train(model, optimizer, before_update=spoil)
    assert not model.weight.isfinite().all()
    assert (rig.why().step, rig.why().pass_) == (LATE, "update")


def test_so_is_one_from_a_bad_checkpoint(rig, trapped):
    def load():
        state = copy.deepcopy(optimizer.state_dict())
        state["state"][0]["exp_avg_sq"].fill_(-1e6)
        optimizer.load_state_dict(state)

    model = nn.Linear(4, 2)
    _, optimizer = trapped(model, torch.optim.Adam(model.parameters()))
    train(model, optimizer, before_step=load)
    assert (rig.why().step, rig.why().culprit.op) == (LATE, "Adam.step")


def test_so_is_one_of_an_optimizer_that_is_not_pytorchs(rig, trapped):
    class Normalized(torch.optim.SGD):
        divisor = 1.0

        def step(self):
            model.weight.data.sub_(0.01 * model.weight.grad / self.divisor)

    model = nn.Linear(4, 2)
    _, optimizer = trapped(model, Normalized(model.parameters()))
    train(model, optimizer, before_step=lambda: setattr(optimizer, "divisor", 0.0))
    assert (rig.why().step, rig.why().culprit.op) == (LATE, "Normalized.step")


def test_state_that_is_spoiled_unseen_is_found_in_the_next_step(rig, trapped):
    model = nn.Linear(4, 2)
    _, optimizer = trapped(model, torch.optim.Adam(model.parameters()))
    train(model, optimizer, before_step=lambda: optimizer.state[model.weight]["exp_avg"].div_(0))
    train(model, optimizer)
    finding = rig.why()
    assert (finding.step, finding.cause, finding.name) == (LATE + 1, "parameter", "weight")
