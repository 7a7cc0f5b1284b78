"""A NaN that the model throws away must not hide a real one, nor be taken for it."""

import math

import pytest

from tests.torch.support import blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")


@pytest.mark.parametrize("masked_steps", [range(8), [1], [4]])
def test_a_nan_that_is_discarded_neither_hides_nor_outranks_a_real_one(rig, trapped, masked_steps):
    model, optimizer = trapped(models.ZeroesMaskedRows())

    def plant(step, batch):
        model.mask[0] = step in masked_steps

    assert all(map(math.isfinite, models.train(model, optimizer, 5, plant)))
    assert rig.why() is None
    model.spot.function = models.log_of_negative
    models.train(model, optimizer, 3)
    real = rig.why()
    assert blamed(real) == (5, "spot", "forward", "nan")
    assert len(rig.notes("trap")) == 1


def test_a_discarded_nan_that_gets_through_later_is_named(rig, trapped):
    model, optimizer = trapped(models.ZeroesMaskedRows())
    model.mask[0] = True
    models.train(model, optimizer, 4, models.at(2, model, "zeroes", False))
    finding = rig.why()
    assert (finding.step, finding.module) == (2, "softmax")


def test_a_discarded_nan_whose_gradient_is_not_discarded_is_the_fault(rig, trapped):
    model, optimizer = trapped(models.ZeroesMaskedRows())
    model.fills = False
    model.mask[0] = True
    models.train(model, optimizer, 3)
    assert model.first.weight.isnan().any()
    assert (rig.why().module, rig.why().pass_) == ("softmax", "forward")
    assert len(rig.notes("trap")) == 1


def test_bad_data_is_reported_after_missing_values_that_were_filled_in(rig, trapped):
    class TwoInputs(nn.Module):
        def __init__(self):
            super().__init__()
            self.flatten, self.main, self.side = nn.Flatten(), nn.Linear(20, 1), nn.Linear(2, 1)

        def forward(self, x, side):
            return self.main(self.flatten(x).nan_to_num()) + self.side(side)

    model, optimizer = trapped(TwoInputs())
    for step in range(4):
        x, side = models.batch(), torch.full((3, 2), math.nan if step == 2 else 1.0)
        x[0, 0, 0] = math.nan
        model(x, side).sum().backward()
        optimizer.step()
    finding = rig.why()
    assert (*blamed(finding), finding.name) == (2, "input", "forward", "data", "input/1")


@pytest.mark.parametrize("accumulates", [False, True])
def test_a_real_fault_is_found_before_the_step_advances(rig, trapped, accumulates):
    model, optimizer = trapped(models.ZeroesMaskedRows())
    model.mask[0] = True
    for function in (None, None, models.log_of_negative):
        model.spot.function = function
        with torch.set_grad_enabled(accumulates):
            output = model(models.batch())
        if accumulates:
            output.sum().backward()
    optimizer.step()
    finding = rig.why()
    assert blamed(finding) == (0, "spot", "forward", "nan")


def test_a_scalers_first_overflows_do_not_count_against_it(rig, trapped):
    model, optimizer = trapped(models.ZeroesMaskedRows())
    model.mask[0] = True
    scaler = torch.amp.GradScaler("cpu", 2.0**30)
    models.train_in_float16(model, optimizer, scaler, 2)
    assert len(rig.notes("skipped")) == 2
    model.spot.function = models.log_of_negative
    models.train_in_float16(model, optimizer, scaler, 1)
    assert blamed(rig.why()) == (2, "spot", "forward", "nan")


def test_one_that_spoils_a_generator_after_the_critics_update_is_the_fault(rig):
    root, fill = models.Apply(), models.Apply()
    root.function, fill.function = torch.sqrt, torch.nan_to_num
    generator, critic = nn.Sequential(nn.Linear(4, 4), root, fill), nn.Linear(4, 1)
    optimizers = [torch.optim.SGD(part.parameters(), 0.01) for part in (critic, generator)]
    rig.attach(generator, optimizer=optimizers, trap=True)
    rig.attach(critic, optimizer=optimizers, trap=True, prefix="critic")
    fake = generator(models.batch())
    for optimizer, judged in zip(optimizers, (fake.detach(), fake), strict=True):
        critic(judged).mean().backward()
        optimizer.step()
    assert generator[0].weight.isnan().any()
    assert blamed(rig.why()) == (0, "1", "forward", "nan")


@pytest.mark.parametrize("scale", [4.0, 2.0**30])
def test_one_that_makes_a_scaler_skip_is_the_fault(rig, trapped, scale):
    model, optimizer = trapped(models.ZeroesMaskedRows())
    model.fills = False
    model.mask[0] = True
    models.train_in_float16(model, optimizer, torch.amp.GradScaler("cpu", scale), 35)
    assert (rig.why().module, rig.why().pass_) == ("softmax", "forward")


def test_a_gradient_that_used_to_be_discarded_is_traced_to_its_maker(rig, trapped):
    root = models.Apply()
    root.function = torch.sqrt
    model, optimizer = trapped(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), root, nn.ReLU()))
    models.train(model, optimizer, 4, models.at(2, root, "function", models.root_of_zero))
    assert blamed(rig.why()) == (2, "2", "backward", "nan")


def test_one_that_stays_in_a_buffer_is_not_harmless(rig, trapped):
    fill = models.Apply()
    fill.function = torch.nan_to_num
    model = nn.Sequential(nn.BatchNorm1d(5, affine=False), fill, nn.Linear(4, 1))
    losses = models.train(*trapped(model), 2, lambda step, x: step or x[0].fill_(math.nan))
    assert all(map(math.isfinite, losses)) and model[0].running_mean.isnan().all()
    assert blamed(rig.why()) == (0, "input", "forward", "data")


def test_one_that_reaches_a_buffer_later_is_reported(rig, trapped):
    fill = models.Apply()
    fill.function = torch.nan_to_num
    model = nn.Sequential(nn.BatchNorm1d(5, affine=False), fill, nn.Linear(4, 1))

    def plant(step, batch):
        model[0].train(step >= 2)
        batch[0].fill_(math.nan)

    models.train(*trapped(model), 4, plant)
    assert blamed(rig.why()) == (2, "input", "forward", "data")


@pytest.mark.parametrize("keep_bytes", [600, 1 << 20])
def test_many_of_them_use_up_no_report_of_a_real_fault(rig, trapped, keep_bytes):
    layers = (models.ZeroesMaskedRows() for _ in range(13))
    model, optimizer = trapped(nn.Sequential(*layers), keep_bytes=keep_bytes)

    def plant(step, batch):
        model[step].mask[0] = True

    models.train(model, optimizer, 13, plant)
    assert rig.why() is None
    model[3].spot.function = models.log_of_negative
    models.train(model, optimizer, 1)
    assert blamed(rig.why()) == (13, "3.spot", "forward", "nan")
