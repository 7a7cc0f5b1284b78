"""What the trap blames, what it saves, and what it keeps quiet about."""

import inspect
import json
import logging
import math
from concurrent.futures import ThreadPoolExecutor

import pytest

import dbgstream
from dbgstream._core.events import EVIDENCE
from tests.torch.support import adapter, assert_same, blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")


def test_a_forward_nan_is_reported_once_with_all_that_reproduces_it(rig, trapped):
    model, optimizer = trapped(models.Net())
    spot, inputs = model.blocks[1].spot, []
    spot.register_forward_pre_hook(lambda module, args: inputs.append(args[0].clone()))
    models.train(model, optimizer, 12, models.at(5, spot, "function", models.log_of_negative))
    finding = rig.why()
    assert blamed(finding) == (5, "blocks.1.spot", "forward", "nan")
    assert len(rig.notes("trap")) == 1
    assert (finding.kind, finding.name) == ("Apply", "blocks.1.spot")
    assert finding.source.endswith(f"models.py:{inspect.getsourcelines(spot.forward)[1]}")
    line = inspect.getsourcelines(models.Block.forward)[1] + 1
    assert finding.called_from.endswith(f"models.py:{line}")
    assert [step for step, _ in finding.run_up["norm of loss"]] == [0, 1, 2, 3, 4]
    assert finding.run_up["norm of blocks.1.spot"][4][1] == pytest.approx(inputs[4].norm().item())
    assert [(e.name, e.saved) for e in finding.inputs] == [("blocks.1.spot/input/0", True)]
    assert_same(rig.value("blocks.1.spot/input/0", op=EVIDENCE), inputs[5])
    assert rig.value("input/0", op=EVIDENCE).shape == (3, 5, 4)
    assert json.loads(json.dumps(finding.to_json(), allow_nan=False))["pass"] == "forward"


def test_the_evidence_replays_the_fault_after_the_weights_are_gone(rig, trapped):
    model, optimizer = trapped(models.UsesKeywords())
    with torch.no_grad():
        model.inner.weight[1] = -2
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    args, kwargs, state = adapter.load_evidence(rig.listener.recording, rig.why())
    assert (args, kwargs["scale"], kwargs["module"]) == ([], 3.0, ("text", None))
    fresh = models.Keywords()
    fresh.load_state_dict(state)
    assert fresh(*args, **kwargs)["y"].isnan().tolist() == [False, True, False, False]


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("place", "fault", "pass_", "cause", "detail"),
    [
        ("spot", "log_of_negative", "forward", "nan", ""),
        ("inline", "log_of_negative", "forward", "nan", "before it calls blocks.0.drop"),
        ("spot", "overflow", "forward", "overflow", "became NaN in blocks.0.d"),
        ("inline", "overflow", "forward", "overflow", "before it calls blocks.0.drop"),
        ("spot", "root_of_zero", "backward", "nan", "SqrtBackward0"),
        ("inline", "root_of_zero", "backward", "nan", "SqrtBackward0"),
        ("spot", "poison_gradient", "backward", "nan", "_PoisonBackward"),
    ],
)
def test_the_maker_is_blamed(rig, trapped, reentrant, place, fault, pass_, cause, detail):
    model, optimizer = trapped(models.Net(reentrant))
    block = model.blocks[0]
    target = (block.spot, "function") if place == "spot" else (block, "inline")
    models.train(model, optimizer, 4, models.at(2, *target, getattr(models, fault)))
    finding = rig.why()
    assert blamed(finding) == (2, "blocks.0.spot" if place == "spot" else "blocks.0", pass_, cause)
    assert detail in str(finding)
    assert [(e.saved, e.stats.nonfinite) for e in finding.inputs] == [(True, 0)]
    assert len(rig.notes("trap")) == 1


@pytest.mark.parametrize("culprit", ["left", "right", "output"])
def test_a_gradient_with_several_sources_is_traced_to_the_right_one(rig, trapped, culprit):
    model, optimizer = trapped(models.Fork())
    target = (model, "inline") if culprit == "output" else (getattr(model, culprit), "function")
    models.train(model, optimizer, 2, models.at(1, *target, models.root_of_zero))
    finding = rig.why()
    assert blamed(finding) == (1, culprit, "backward", "nan")
    assert finding.name == "first/grad"
    assert f"{culprit}/grad" in [exhibit.name for exhibit in finding.evidence]


@pytest.mark.parametrize("where", ["output", "module", "weight"])
def test_the_jobs_own_gradient_hooks_are_blamed_on_their_module(rig, trapped, where):
    model = models.mlp()
    if where == "weight":
        model.b.weight.register_hook(lambda gradient: gradient * torch.nan)
    elif where == "module":
        model.b.register_full_backward_hook(lambda module, into, _: (into[0] * torch.nan,))
    else:
        model.b.register_forward_hook(lambda m, a, y: y.register_hook(lambda g: g * math.nan) and y)
    models.train(*trapped(model), 1)
    assert blamed(rig.why()) == (0, "b", "backward", "nan")


@pytest.mark.parametrize(
    ("fault", "pass_", "cause"),
    [
        ("log_of_negative", "forward", "nan"),
        ("overflow", "forward", "overflow"),
        ("root_of_zero", "backward", "nan"),
    ],
)
def test_a_fault_after_the_model_is_blamed_on_the_loss(rig, trapped, fault, pass_, cause):
    def loss_of(step, output):
        return (getattr(models, fault)(output) if step == 1 else output).mean()

    models.train(*trapped(models.mlp()), 3, loss_of=loss_of)
    assert blamed(rig.why()) == (1, "loss", pass_, cause)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_data_is_blamed_on_the_data(rig, trapped, value):
    def plant(step, x):
        x[0, 0, 0] = value if step == 2 else 0

    models.train(*trapped(models.Net()), 4, plant)
    finding = rig.why()
    assert blamed(finding) == (2, "input", "forward", "data")
    assert finding.tensor.stats.nonfinite == 1


def test_a_row_of_minus_infinity_in_the_data_is_no_mask(rig, trapped):
    models.train(*trapped(models.Net()), 1, lambda step, x: x[0, 0].fill_(-math.inf))
    assert blamed(rig.why()) == (0, "input", "forward", "data")


def test_a_bias_with_a_mask_in_it_is_not_blamed_for_anothers_nan(rig, trapped):
    model, _ = trapped(models.Biased())
    model(models.batch(), torch.rand(5, 4).masked_fill(torch.eye(5, 4) > 0, -math.inf))
    assert blamed(rig.why()) == (0, "output", "forward", "nan")


def test_missing_values_that_the_model_fills_in_are_no_alarm(rig, trapped):
    model = models.Fork()
    model.first.register_forward_pre_hook(lambda module, args: args[0].nan_to_num())
    models.train(*trapped(model), 3, lambda step, x: x[0].fill_(math.nan))
    assert rig.why() is None


def test_a_parameter_that_was_already_bad_is_named(rig, trapped):
    model, optimizer = trapped(models.Net())
    weight = model.blocks[1].down.weight
    models.train(model, optimizer, 3, lambda step, x: step == 1 and weight.data[0].fill_(math.nan))
    finding = rig.why()
    assert blamed(finding) == (1, "blocks.1.down", "forward", "parameter")
    assert (finding.name, finding.tensor.stats.nan) == ("blocks.1.down.weight", 16)


def test_the_optimizer_is_blamed_for_its_own_nan(rig, trapped):
    model = nn.Sequential(nn.Embedding(5, 2))
    _, optimizer = trapped(model, torch.optim.Adam(model.parameters(), eps=0))
    model(torch.tensor([1])).sum().backward()
    optimizer.step()
    finding = rig.why()
    assert blamed(finding) == (0, "0", "update", "nan")
    assert (finding.name, "eps=0" in str(finding)) == ("0.weight", True)
    assert {"0.weight/grad", "0.weight/exp_avg_sq"} <= {e.name for e in finding.evidence}


def test_an_overflow_that_reaches_the_weights_is_an_alarm(rig, trapped):
    model = models.mlp()
    _, optimizer = trapped(model, torch.optim.SGD(model.parameters(), 1e38))
    model(models.batch()).sum().backward()
    optimizer.step()
    assert blamed(rig.why())[2:] == ("update", "overflow")


def test_a_gradient_spoiled_after_the_backward_pass_is_told_apart(rig, trapped):
    model, optimizer = trapped(models.mlp())
    model(models.batch()).sum().backward()
    model.b.bias.grad[0] = math.nan
    optimizer.step()
    assert blamed(rig.why()) == (0, "b", "update", "gradient")


def test_clipping_does_not_hide_where_a_gradient_went_bad(rig, trapped):
    model, optimizer = trapped(models.Net())
    model.blocks[1].spot.function = models.poison_gradient
    model(models.batch()).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    assert blamed(rig.why()) == (0, "blocks.1.spot", "backward", "nan")


@pytest.mark.parametrize("healthy_steps", [0, 3])
def test_a_causal_mask_is_quiet_and_a_masked_row_is_blamed_on_the_softmax(
    rig, trapped, healthy_steps
):
    model, optimizer = trapped(models.Attention())
    allowed = torch.ones(5, 5, dtype=torch.bool).tril()
    for step in range(healthy_steps + 1):
        assert rig.why() is None
        allowed[2] &= step < healthy_steps
        model(models.batch(), allowed).sum().backward()
        optimizer.step()
    finding = rig.why()
    assert blamed(finding) == (healthy_steps, "weigh", "forward", "nan")
    assert "A whole row of weigh/input/0 is -inf" in str(finding)


def test_the_odd_row_of_a_padding_mask_is_pointed_out(rig):
    rig.attach(model := nn.MultiheadAttention(4, 2, batch_first=True), trap=True)
    model(*[models.batch()] * 3, key_padding_mask=torch.arange(15).reshape(3, 5) < 5)
    rows = [detail for detail in rig.why().details if "whole row" in detail]
    assert rows == ["A whole row of input/key_padding_mask is True."]


def test_a_diverging_output_of_minus_infinity_is_no_mask(rig, trapped):
    model = nn.Sequential(nn.Linear(4, 2), models.Apply(), nn.Identity())
    gains = iter([1, 1e10, math.inf])
    model[1].function = lambda x: -x.abs() * next(gains)
    models.train(*trapped(model, torch.optim.SGD(model.parameters(), 0)), 3)
    assert blamed(rig.why()) == (2, "1", "forward", "overflow")
    assert "diverging" in str(rig.why())


def test_the_log_of_zero_is_not_taken_for_a_mask(rig, trapped):
    model = nn.Sequential(nn.Linear(4, 8), models.Apply(), nn.LayerNorm(8))
    plant = models.at(1, model[1], "function", lambda x: (x.abs() * torch.arange(8)).log())
    models.train(*trapped(model), 2, plant)
    assert blamed(rig.why()) == (1, "1", "forward", "overflow")


@pytest.mark.parametrize("harmless", ["squashed", "huge", "masked output", "masked weight"])
def test_harmless_extremes_are_no_alarm(rig, trapped, harmless):
    functions = {
        "squashed": lambda x: x + math.inf,
        "huge": lambda x: x + torch.finfo().min,
        "masked output": lambda x: x.masked_fill(torch.arange(4) == 0, -math.inf),
    }
    model = nn.Sequential(nn.Linear(4, 4), models.Apply(functions.get(harmless)))
    if harmless == "squashed":
        model.append(nn.Sigmoid())
    if harmless == "masked weight":
        model[0].bias.data[0] = -math.inf
    models.train(*trapped(model), 3, loss_of=lambda step, output: output.softmax(-1).square().sum())
    assert rig.why() is None


def test_an_infinite_gradient_that_is_clipped_away_is_no_alarm(rig, trapped):
    model, optimizer = trapped(nn.Sequential(nn.Linear(1, 1), models.Apply(torch.sqrt)))
    model[0].weight.data.fill_(0), model[0].bias.data.fill_(0)
    model(torch.ones(1)).backward()
    assert model[0].bias.grad.isinf()
    nn.utils.clip_grad_value_(model.parameters(), 1.0)
    optimizer.step()
    assert rig.why() is None


@pytest.mark.parametrize("fused", [False, True])
def test_a_scalers_skipped_steps_are_noted_and_counted(rig, trapped, fused):
    model = models.Net()
    _, optimizer = trapped(model, torch.optim.Adam(model.parameters(), fused=fused))
    scales = models.train_in_float16(model, optimizer, torch.amp.GradScaler("cpu", 2.0**30), 25)
    skipped = [step for step in range(25) if scales[step + 1] < scales[step]]
    assert 10 < len(skipped) < 20
    assert [note.step for note in rig.notes("skipped")] == skipped
    assert (rig.why(), rig.dbg.current_step) == (None, 25)


def test_skipped_steps_that_persist_are_an_alarm(rig, trapped):
    model, optimizer = trapped(models.Net())
    model.blocks[1].spot.function = models.root_of_zero
    models.train_in_float16(model, optimizer, torch.amp.GradScaler("cpu", 2.0**30), 40)
    finding = rig.why()
    assert (finding.module, finding.pass_) == ("blocks.1.spot", "backward")
    assert "32 steps in a row" in str(finding)
    assert len(rig.notes("trap")) == 1


@pytest.mark.parametrize(("shrink", "alarms"), [(0.5, 0), (1, 1)])
def test_a_scaler_of_the_jobs_own_is_treated_alike(rig, trapped, shrink, alarms):
    model, optimizer = trapped(models.mlp())
    scale = 2.0**30
    for _ in range(40):
        with torch.autocast("cpu", torch.float16):
            loss = model(models.batch()).float().square().mean()
        optimizer.zero_grad()
        (loss * scale).backward()
        if all(parameter.grad.div_(scale).isfinite().all() for parameter in model.parameters()):
            optimizer.step()
        else:
            scale *= shrink
    assert len(rig.notes("skipped")) > 10
    assert len(rig.notes("trap")) == alarms


def test_an_overflow_that_the_scaler_is_not_asked_about_is_an_alarm(rig, trapped):
    model, optimizer = trapped(models.mlp())
    with torch.autocast("cpu", torch.float16):
        loss = model(models.batch()).float().sum()
    torch.amp.GradScaler("cpu", 2.0**30).scale(loss).backward()
    optimizer.step()
    finding = rig.why()
    assert blamed(finding) == (0, "loss", "backward", "overflow")
    assert "reach the weights" in str(finding)


def test_a_new_fault_after_recovery_is_reported_and_a_repeat_is_not(rig):
    model = models.Net()
    rig.attach(model, trap=True)
    for step in range(12):
        for number, block in enumerate(model.blocks):
            faulty = step in ((1, 4), (7,))[number]
            block.spot.function = models.log_of_negative if faulty else None
        model(models.batch())
        rig.dbg.step()
    reports = [(note.step, note.data["module"]) for note in rig.notes("trap")]
    assert reports == [(1, "blocks.0.spot"), (7, "blocks.1.spot")]
    assert "Later faults: blocks.1.spot at step 7" in str(rig.why())


def test_a_nan_that_makes_the_model_raise_is_still_explained(rig, trapped):
    sampler = models.Apply(lambda x: torch.distributions.Normal(x, 1).sample())
    model = nn.Sequential(nn.Linear(4, 4), models.Apply(models.log_of_negative), sampler)
    trapped(model)
    with pytest.raises(ValueError, match="Expected parameter loc"):
        model(models.batch())
    assert blamed(rig.why()) == (0, "1", "forward", "nan")


def test_the_faulty_call_of_a_reused_module_is_numbered(rig, trapped):
    model, optimizer = trapped(models.Loop(50))
    calls = iter(range(50))
    model.cell.register_forward_hook(lambda m, a, y: y * math.nan if next(calls) == 31 else y)
    models.train(model, optimizer, 1)
    assert (rig.why().module, rig.why().iteration) == ("cell", 31)


def test_a_nan_from_one_model_is_not_the_next_ones_data(rig):
    first = nn.Sequential(nn.Linear(4, 4), models.Apply(models.poison_gradient))
    second = models.mlp()
    rig.attach(first, prefix="generator", trap=True)
    rig.attach(second, prefix="critic", trap=True)
    second(first(models.batch())).sum().backward()
    assert blamed(rig.why()) == (0, "generator.1", "backward", "nan")


def test_one_bad_request_among_many_threads_is_found(rig):
    model = models.Net().eval()
    requests = [models.batch() for _ in range(200)]
    requests[150][1, 2, 3] = math.nan
    rig.attach(model, trap=True)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(torch.no_grad()(model), requests))
    assert blamed(rig.why()) == (0, "input", "forward", "data")
    assert_same(rig.value("input/0", op=EVIDENCE), requests[150])


@pytest.mark.parametrize("fault", ["log_of_negative", "root_of_zero"])
def test_a_small_budget_keeps_the_blame_and_says_what_it_let_go(rig, trapped, fault):
    model, optimizer = trapped(models.Net(), keep_bytes=2000)
    plant = models.at(1, model.blocks[0].spot, "function", getattr(models, fault))
    models.train(model, optimizer, 2, plant)
    finding = rig.why()
    assert (finding.step, finding.module) == (1, "blocks.0.spot")
    assert finding.inputs[0].saved == (fault == "log_of_negative")
    assert ("keep_bytes" in str(finding)) == (fault == "root_of_zero")


def test_batches_that_never_get_a_backward_pass_stay_within_the_budget(rig):
    from torch.multiprocessing.reductions import StorageWeakRef

    model, storages = models.mlp(), []
    rig.attach(model, trap=True, keep_bytes=10_000)
    for _ in range(200):
        x = torch.randn(25, 4)
        storages.append(StorageWeakRef(x.untyped_storage()))
        model(x)
    assert sum(not storage.expired() for storage in storages) <= 10_000 // x.nbytes


def test_evidence_larger_than_the_queue_arrives_whole(rig):
    rig.connect(max_bytes=1 << 16)
    model, x = nn.Sequential(nn.Bilinear(64, 64, 64)), torch.randn(2000, 64)
    model[0].register_forward_hook(lambda module, args, output: output * math.nan)
    rig.attach(model, trap=True)
    model[0](x, -x)
    args, _, state = adapter.load_evidence(rig.listener.recording, rig.why())
    torch.testing.assert_close([args, state], [[x, -x], model[0].state_dict()], rtol=0, atol=0)
    assert rig.dbg.counters().dropped == 0


def test_without_a_listener_the_finding_is_logged(caplog):
    model = models.Net()
    model.blocks[1].spot.function = models.log_of_negative
    with dbgstream.connect_sync(close_timeout=0.1) as dbg, adapter.attach(model, dbg, trap=True):
        model(models.batch())
    (record,) = [record for record in caplog.records if record.levelno == logging.ERROR]
    assert "Step 0, in the forward pass: blocks.1.spot (Apply) made NaN" in record.message
    assert "No listener confirmed" in record.message


@pytest.mark.parametrize(("trap", "reads"), [(False, 0), (True, 2)])
def test_the_host_waits_twice_a_step_however_many_tensors_there_are(rig, monkeypatch, trap, reads):
    from torch.overrides import TorchFunctionMode

    class Reads(TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in ("item", "tolist", "numpy", "__bool__", "__float__")
            return function(*args, **kwargs or {})

    monkeypatch.setattr("dbgstream.torch._tape.Tape.on_cpu", False)
    model = models.Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rig.attach(model, optimizer=optimizer, trap=trap)
    models.train(model, optimizer, 1)
    with Reads() as counter:
        models.train(model, optimizer, 3)
    assert counter.count == 3 * reads


def test_code_between_two_modules_is_not_taken_for_the_data(rig, trapped):
    model, _ = trapped(models.mlp())
    model.b(models.log_of_negative(model.a(models.batch()))).sum().backward()
    rig.dbg.step()
    finding = rig.why()
    assert blamed(finding) == (0, "input", "forward", "nan")
    assert "after a (Linear) and before b (Linear)" in finding.summary
    assert [(item.name, item.saved) for item in finding.evidence] == [("a", True)]


def test_a_tensor_whose_memory_the_job_has_freed_is_not_read(rig, trapped):
    model, _ = trapped(models.Net())
    model.blocks[1].spot.function = models.log_of_negative
    inputs = []
    model.blocks[1].spot.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    model.head.register_forward_hook(lambda *_: inputs[0].untyped_storage().resize_(0) and None)
    model(models.batch())
    rig.dbg.step()
    finding = rig.why()
    assert blamed(finding) == (0, "blocks.1.spot", "forward", "nan")
    assert [item.saved for item in finding.inputs] == [False]
    assert "or got it from blocks.1.spot/input/0, whose memory" in finding.summary
    assert "keep_bytes" not in str(finding)


def test_a_bad_parameter_outside_the_model_is_mentioned(rig, trapped):
    model, temperature = models.mlp(), nn.Parameter(torch.ones(()))
    _, optimizer = trapped(model, torch.optim.SGD([*model.parameters(), temperature], 0.01))

    def loss_of(step, output):
        return (output * temperature).square().mean() + (temperature * (step != 1)).sqrt()

    models.train(model, optimizer, 3, loss_of=loss_of)
    assert "SGD also trains a parameter of shape [] that is in no attached" in str(rig.why())


def test_a_report_mentions_eval_mode_and_an_edit_at_a_pause(rig, trapped):
    model, _ = trapped(models.mlp().eval())
    rig.edit("a", lambda: model(models.batch()), lambda value: value * math.nan)
    rig.dbg.step()
    assert {"The model was in eval mode.", "In this step a pause edited a."} <= {*rig.why().details}
