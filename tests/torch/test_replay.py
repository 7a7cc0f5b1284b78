"""A replay finds the op, leaves no trace in the job, and can be repeated in another process."""

import copy
import math
import random

import numpy as np
import pytest

import dbgstream
from tests.torch.support import adapter, blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")


def test_a_replay_leaves_no_trace(rig):
    def run(trapped):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        model, seen = models.Restless(), []
        model.norm.register_forward_hook(lambda *_: seen.append("forward"))
        model.first.weight.register_hook(lambda gradient: seen.append("backward"))
        optimizer = torch.optim.Adam(model.parameters())
        if trapped:
            rig.attach(model, optimizer=optimizer, trap=True)
        for step in range(6):
            x = torch.randn(8, 4)
            model(x).square().mean().backward()
            gradients = [parameter.grad.clone() for parameter in model.parameters()]
            if step != 3:
                optimizer.step()
            optimizer.zero_grad()
            yield [x, gradients, copy.deepcopy(model.state_dict()), model.generator.get_state()]
            yield [random.random(), np.random.rand(), model.calls, list(model.history), len(seen)]

    plain = list(run(False))
    torch.testing.assert_close(list(run(True)), plain, rtol=0, atol=0, equal_nan=True)
    finding = rig.why()
    assert (*blamed(finding), finding.culprit.op) == (3, "output", "backward", "nan", "sqrt")
    assert (finding.reproduced, finding.action) == (True, "skipped")


def test_a_callers_cache_is_not_touched(rig):
    model, cache = models.Caching(), models.Cache()
    rig.attach(model, trap=True)
    with torch.no_grad():
        for value in (1.0, 2.0, -9.0):
            model(torch.full((1, 4), value), cache)
    assert [len(cache.keys), cache.length] == [3, 3]
    assert (rig.why().culprit.op, rig.why().reproduced) == ("log", True)


def test_an_error_in_the_replay_stays_out_of_the_job(rig, trapped):
    tickets = iter(range(1))
    model = nn.Sequential(nn.Linear(4, 4), models.Apply(lambda x: [x * math.nan][next(tickets)]))
    models.train(*trapped(model), 1)
    assert "running it again raised StopIteration" in str(rig.why())
    assert rig.why().reproduced is None


def test_a_fault_that_does_not_reproduce_is_probed_from_then_on(rig, reads):
    faults = iter([0, 0, 1, 0, 0, 1] + [0] * 9)  # the replays take their turns too
    spot = models.Apply(lambda x: x * (math.nan if next(faults) else 1))
    model = nn.Sequential(nn.Linear(4, 4), spot, nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rig.attach(model, optimizer=optimizer, on_fault="skip")
    models.train(model, optimizer, 6)
    first, second = (dbgstream.Finding.from_json(note.data) for note in rig.notes("trap"))
    assert (first.step, first.reproduced, first.culprit) == (2, False, None)
    assert "did not show the fault" in str(first)
    assert blamed(second) == (4, "1", "forward", "nan")


@pytest.mark.parametrize(
    ("fault", "pass_"), [("log_of_negative", "forward"), ("root_of_zero", "backward")]
)
@pytest.mark.parametrize("reentrant", [None, True])
def test_a_model_that_writes_into_a_cache_of_its_own_is_probed(
    rig, trapped, fault, pass_, reentrant
):
    model = models.Net(reentrant)
    model.first.total = torch.zeros(())
    model.first.register_forward_pre_hook(lambda module, args: module.total.add_(1) is None or None)
    plant = models.at(3, model.blocks[0].spot, "function", getattr(models, fault))
    models.train(*trapped(model), 4, plant)
    assert (*blamed(rig.why()), rig.why().reproduced) == (3, "blocks.0.spot", pass_, "nan", None)
    assert model.first.total == 4


def test_a_backward_fault_just_after_a_reentrant_checkpoint_is_the_models(rig, trapped):
    model = models.Net(reentrant=True)
    model.head = nn.Sequential(models.Apply(models.root_of_zero), model.head)
    models.train(*trapped(model), 1)
    assert blamed(rig.why()) == (0, "head.0", "backward", "nan")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("where", ["model", "backward", "loss"])
def test_the_failure_repeats_with_a_fresh_model(rig, where, autocast):
    def build(seed):
        torch.manual_seed(seed)
        return models.DropsRows(where)

    model = build(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rig.attach(model, optimizer=optimizer, trap=True)
    for _ in range(2000):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, autocast):
            output = model(torch.randn(8, 4))
        (output.sum(-1).log() if where == "loss" else output.square()).mean().backward()
        optimizer.step()
        if not model.first.weight.isfinite().all():
            break
    finding = rig.why()
    assert finding.step > 0
    again = adapter.replay(build(1), rig.listener.recording, finding)
    assert again.reproduced
    assert (blamed(again), again.samples) == (blamed(finding), finding.samples)
    assert again.to_json()["culprit"] == finding.to_json()["culprit"]


def test_only_what_a_replay_needs_is_saved(rig):
    def build():
        torch.manual_seed(0)
        frozen = nn.Linear(16, 16).requires_grad_(False)
        return nn.Sequential(
            nn.Embedding(5000, 16),
            frozen,
            nn.Linear(16, 4),
            models.Apply(models.log_of_negative),
            nn.Linear(4, 900),
        )

    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer, trap=True)
    model(torch.tensor([[7, 8, 7]])).sum().backward()
    optimizer.step()
    weights = {event.name: event.shape for event in rig.events("*.*")}
    assert weights == {
        "0.weight/indices": (2,),
        "0.weight/rows": (2, 16),
        "2.weight": (4, 16),
        "2.bias": (4,),
    }
    assert adapter.replay(build(), rig.listener.recording, rig.why()).culprit.op == "log"
    other = build()
    other[1].weight += 1
    with pytest.raises(dbgstream.NotFound, match=r"frozen weights 1\.weight"):
        adapter.replay(other, rig.listener.recording, rig.why())
    with pytest.raises(dbgstream.NotFound, match="which this one lacks"):
        adapter.replay(models.mlp(), rig.listener.recording, rig.why())


def test_a_recording_cannot_name_a_function_of_its_own(rig, trapped, tmp_path):
    from dataclasses import replace

    models.train(*trapped(models.mlp()), 1, loss_of=lambda step, output: (output - 9).log().sum())
    recipe = copy.deepcopy(rig.why().recipe)
    recipe["entries"][1] |= {"function": "torch.save", "args": {"tuple": [1, str(tmp_path / "x")]}}
    with pytest.raises(dbgstream.ProtocolError):
        adapter.replay(models.mlp(), rig.listener.recording, replace(rig.why(), recipe=recipe))
    assert not (tmp_path / "x").exists()


def test_a_view_does_not_keep_what_it_was_cut_from(rig):
    from torch.multiprocessing.reductions import StorageWeakRef

    model = models.mlp()
    rig.attach(model, trap=True)
    whole = torch.zeros(1 << 20, 4)
    storage, x = StorageWeakRef(whole.untyped_storage()), whole[:8]
    with torch.no_grad():
        output = model.train()(x)
    del whole, x
    assert storage.expired() and output is not None
