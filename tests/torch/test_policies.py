"""What becomes of a job at a fault: skip, pause and stop."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, adapter, blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")

OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "weight_decay": 0.1},
    "AdamW": {},
    "AdamW foreach": {"foreach": True},
    "AdamW fused": {"fused": True},
    "RMSprop": {},
    "NAdam": {},
    "Adagrad": {},
    "ASGD": {},
}


def with_statistics():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))


def batches(bad, count=6, micro=1):
    """`bad` has the steps whose first micro-batch has a NaN in row 2."""
    data = torch.randn(count, micro, 8, 4, generator=torch.Generator().manual_seed(1))
    for step in bad:
        data[step, 0, 2, 1] = math.nan
    return data


def plain(model, optimizers, micro_batches):
    for x in micro_batches:
        model(x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    for optimizer in optimizers:
        optimizer.step()
    model.zero_grad()


def with_closure(model, optimizers, micro_batches):
    def closure():
        model.zero_grad()
        for x in micro_batches:
            (loss := model(x).square().mean()).backward()
        return loss

    optimizers[0].step(closure=closure)
    for optimizer in optimizers[1:]:
        optimizer.step()


def scaled(model, optimizers, micro_batches):
    scaler = torch.amp.GradScaler("cpu", 8.0)
    for x in micro_batches:
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
    for optimizer in optimizers:
        scaler.step(optimizer)
    scaler.update()
    model.zero_grad()


def state_of(model, optimizers):
    return [model.state_dict(), *(optimizer.state_dict()["state"] for optimizer in optimizers)]


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "loop", "micro", "several"),
    [
        *((name, plain, 1, False) for name in OPTIMIZERS),
        *(
            (name, loop, 3, several)
            for name in ("AdamW", "AdamW fused")
            for loop in (plain, with_closure, scaled)
            for several in (False, True)
        ),
    ],
)
def test_a_skipped_step_is_as_if_it_had_been_left_out(rig, reads, name, loop, micro, several):
    def build():
        model, kind = with_statistics(), getattr(torch.optim, name.split()[0])
        parts = [model[:2], model[2:]] if several else [model]
        return model, [kind(part.parameters(), lr=0.01, **OPTIMIZERS[name]) for part in parts]

    expected, data = build(), batches([2, 4], micro=micro)
    for step in (0, 1, 3, 5):
        loop(*expected, data[step])
    model, optimizers = build()
    rig.attach(model, optimizer=optimizers, on_fault="skip")
    for micro_batches in data:
        loop(model, optimizers, micro_batches)
    assert_identical(state_of(model, optimizers), state_of(*expected))
    finding = rig.why()
    assert (*blamed(finding), finding.samples) == (2, "input", "forward", "data", (2,))
    assert (finding.action, finding.repeats, rig.dbg.current_step) == ("skipped", (4,), 6)
    assert sorted({note.step for note in rig.notes("skipped")}) == [2, 4]


@pytest.fixture
def job(rig):
    def attach(policy, **options):
        model = with_statistics()
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        rig.attach(model, optimizer=optimizer, trap=True, on_fault=policy)
        return model, [optimizer]

    return attach


def train(model, optimizers, data):
    for micro_batches in data:
        plain(model, optimizers, micro_batches)


def is_finite(model):
    return all(tensor.isfinite().all() for tensor in model.state_dict().values())


def test_a_gradient_spoiled_after_the_backward_pass_is_skipped_too(rig, job):
    model, (optimizer,) = job("skip")
    model(torch.randn(8, 4)).sum().backward()
    model[3].bias.grad[0] = math.nan
    optimizer.step()
    assert is_finite(model)
    assert (*blamed(rig.why()), rig.why().action) == (0, "3", "update", "gradient", "skipped")


def test_repeats_are_counted_and_not_replayed_each_time(rig, job):
    model, optimizers = job("skip")
    calls = []
    model[2].forward = lambda x: calls.append(None) or x.tanh()
    train(model, optimizers, batches(range(0, 60, 3), 60))
    assert len(calls) < 60 + 20
    assert len(rig.notes("trap")) == 1
    assert rig.call(rig.listener.status).jobs[0].trap == "skip"
    rig.attach(model).detach()
    assert "19 later steps" in str(rig.why())


def test_a_job_never_spins_while_skipping_every_step(rig, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizers = job("skip")
    with pytest.raises(dbgstream.Stopped, match="20 steps in a row") as stopped:
        train(model, optimizers, batches(range(2, 100), 100))
    assert rig.dbg.current_step == 22
    assert torch.load(stopped.value.path, weights_only=True)["step"] == 22


def test_weights_that_are_already_bad_stop_the_job(rig, job):
    model, optimizers = job("skip")
    model[0].weight.data[1, 1] = math.nan
    with pytest.raises(dbgstream.Stopped, match=r"already bad.*nothing was saved") as stopped:
        train(model, optimizers, batches([]))
    assert stopped.value.path is None
    assert (*blamed(rig.why()), rig.why().action) == (0, "0", "forward", "parameter", "stopped")
    assert "bad from the start" in str(rig.why())


def test_an_update_that_makes_the_nan_stops_the_job(rig):
    model = nn.Sequential(nn.Embedding(5, 2))
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    rig.attach(model, optimizer=optimizer, on_fault="skip")
    model(torch.tensor([1])).sum().backward()
    with pytest.raises(dbgstream.Stopped, match=r"update itself.*no longer good"):
        optimizer.step()


def test_stop_saves_the_last_good_state(rig, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizers = job("stop")
    train(model, optimizers, batches([], 3))
    good = copy.deepcopy(state_of(model, optimizers))
    with pytest.raises(dbgstream.Stopped, match="Step 3") as stopped:
        train(model, optimizers, batches([0]))
    saved = torch.load(stopped.value.path, weights_only=True)
    assert_identical([saved["model"], saved["optimizer"]["state"]], good)
    with_statistics().load_state_dict(saved["model"])
    optimizers[0].load_state_dict(saved["optimizer"])
    assert stopped.value.path in str(rig.why())


def test_a_policy_that_cannot_be_made_safe_is_refused(rig):
    model = models.mlp()
    with pytest.raises(dbgstream.Unsupported, match="LBFGS"):
        adapter.attach(
            model, rig.dbg, optimizer=torch.optim.LBFGS(model.parameters()), on_fault="skip"
        )
    with pytest.raises(dbgstream.InvalidArgument, match="continue or skip"):
        adapter.attach(model, rig.dbg, on_fault="ignore")
    rig.attach(model, on_fault="skip")
    model(models.batch() * math.nan).sum().backward()
    rig.dbg.step()
    model(models.batch())
    assert "without a torch.optim optimizer" in rig.notices()[0]


def test_a_pause_that_nobody_answers_skips(rig):
    rig.connect(break_timeout=0.3)
    model = with_statistics()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1)]
    rig.attach(model, optimizer=optimizers, on_fault="pause")
    train(model, optimizers, batches([1]))
    assert is_finite(model)
    assert "nobody chose in time" in str(rig.why())


@pytest.mark.parametrize("choice", ["skip", "continue", "stop"])
def test_a_running_job_is_given_a_policy_and_is_held_until_someone_chooses(
    rig, tmp_path, monkeypatch, choice
):
    monkeypatch.chdir(tmp_path)
    model = with_statistics()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1)]
    rig.attach(model, optimizer=optimizers)
    train(model, optimizers, batches([], 2))
    rig.call(rig.listener.set_trap, on_fault="pause")
    with ThreadPoolExecutor(1) as pool, rig.entered(aclosing(rig.listener.faults())) as faults:
        running = pool.submit(train, model, optimizers, batches([1], 3))
        fault = rig.call(faults.__anext__)
        assert (fault.finding.step, fault.finding.samples, fault.finding.action) == (3, (2,), None)
        assert rig.why().action is None
        assert rig.call(fault.tensor, "3.weight").value.tolist() == model[3].weight.tolist()
        assert rig.call(fault.tensor, "3.weight/grad").stats.nan == 12
        rig.call(fault.decide, choice)
        if choice == "continue":  # the next step is bad too
            rig.call(rig.call(faults.__anext__).decide, choice)
        error = running.exception(DEADLINE)
    assert type(error) is (dbgstream.Stopped if choice == "stop" else type(None))
    assert is_finite(model) == (choice != "continue")
    assert (
        rig.why().action == {"skip": "skipped", "continue": "continued", "stop": "stopped"}[choice]
    )


def test_a_lifted_trap_checks_nothing_and_says_so(rig, job):
    model, optimizers = job("skip")
    train(model, optimizers, batches([], 2))
    rig.call(rig.listener.set_trap, on=False)
    train(model, optimizers, batches([0], 2))
    assert (is_finite(model), rig.why()) == (False, None)
    assert rig.notes("coverage")[-1].data["gaps"] == ["The trap was lifted at step 2."]


def test_an_edit_that_does_not_save_the_step_says_so_and_hides_no_later_fault(rig):
    model = nn.Sequential(nn.Linear(4, 4), models.Apply(lambda x: (x + 6).sqrt()), nn.Linear(4, 1))
    optimizers = [torch.optim.SGD(model.parameters(), 0.01)]
    rig.attach(model, optimizer=optimizers, on_fault="skip")
    x = torch.randn(1, 64, 4) * 100
    rig.edit("1", lambda: plain(model, optimizers, x), np.nan_to_num)
    first = rig.why()
    assert (*blamed(first), first.culprit.op) == (0, "1", "forward", "nan", "sqrt")
    assert "did not save the step" in str(first)
    plain(model, optimizers, x)
    assert rig.why().repeats == (1,)
    rig.edit("1", lambda: plain(model, optimizers, x), np.nan_to_num)
    assert "The edit did not save step 2" in rig.notices()[-1]
