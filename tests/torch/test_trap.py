"""What the trap blames, what it saves, and what it keeps quiet about."""

import copy
import gc
import inspect
import json
import logging
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import dbgstream
from dbgstream._core.events import EVIDENCE
from tests.torch.support import DEADLINE, adapter, assert_same, blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")


def test_a_forward_nan_is_reported_once_with_all_that_reproduces_it(rig, trapped):
    model, optimizer = trapped(models.Net())
    spot, inputs = model.blocks[1].spot, []
    spot.register_forward_pre_hook(lambda module, args: inputs.append(args[0].clone()))
    losses = models.train(
        model, optimizer, 12, models.at(5, spot, "function", models.log_of_negative)
    )
    finding = rig.why()
    assert blamed(finding) == (5, "blocks.1.spot", "forward", "nan")
    assert len(rig.notes("trap")) == 1
    assert (finding.kind, finding.name) == ("Apply", "blocks.1.spot")
    assert finding.source.endswith(f"models.py:{inspect.getsourcelines(spot.forward)[1]}")
    line = inspect.getsourcelines(models.log_of_negative)[1] + 1
    assert (finding.culprit.op, finding.culprit.line) == ("log", line)
    assert finding.culprit.operands[0].value == pytest.approx(inputs[5][0, 0, 0].item() - 1000)
    line = inspect.getsourcelines(models.Block.forward)[1] + 1
    assert finding.called_from.endswith(f"models.py:{line}")
    assert list(finding.run_up["loss"]) == [(step, losses[step].item()) for step in range(5)]
    assert [step for step, _ in finding.run_up["gradient norm"]] == [0, 1, 2, 3, 4]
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
        ("spot", "log_of_negative", "forward", "nan", "log in blocks.0.spot (Apply)"),
        ("inline", "log_of_negative", "forward", "nan", "log in blocks.0 (Block)"),
        ("spot", "overflow", "forward", "overflow", "became NaN in"),
        ("inline", "overflow", "forward", "overflow", "exp in blocks.0 (Block)"),
        ("spot", "root_of_zero", "backward", "nan", "the gradient of sqrt(0)"),
        ("inline", "root_of_zero", "backward", "nan", "the gradient of sqrt(0)"),
        ("spot", "poison_gradient", "backward", "nan", "_Poison.apply"),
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
    assert finding.culprit.op == "sqrt"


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


@pytest.mark.parametrize("place", [0, -1])
def test_a_result_that_a_hook_adds_is_replayed(rig, trapped, place):
    def add_result(module, args, output):
        results = [output + 1, output + 2]
        results.insert(place % 3, output * 0)
        return results

    model = models.mlp()
    model.register_forward_hook(add_result)
    models.train(*trapped(model), 1, loss_of=lambda _, results: results[place].sqrt().sum())
    finding = rig.why()
    assert (finding.module, finding.pass_, finding.culprit.op) == ("loss", "backward", "sqrt")
    assert finding.reproduced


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
    assert "A row is masked whole" in str(finding)


def test_the_odd_row_of_a_padding_mask_is_pointed_out(rig):
    rig.attach(model := nn.MultiheadAttention(4, 2, batch_first=True), trap=True)
    model(*[models.batch()] * 3, key_padding_mask=torch.arange(15).reshape(3, 5) < 5)
    assert (rig.why().culprit.op, rig.why().samples) == ("softmax", (0,))


def test_a_diverging_output_of_minus_infinity_is_no_mask(rig, trapped):
    model = nn.Sequential(nn.Linear(4, 2), models.Apply(), nn.Identity())

    def plant(step, x):
        model[1].function = lambda x: -x.abs() * [1, 1e10, 1e30][step] * [1, 1, 1e30][step]

    models.train(*trapped(model, torch.optim.SGD(model.parameters(), 0)), 3, plant)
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
    assert "the update was applied" in str(finding)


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
    sampler = models.Apply(lambda x: torch.distributions.Normal(x, 1, validate_args=True).sample())
    model = nn.Sequential(nn.Linear(4, 4), models.Apply(models.log_of_negative), sampler)
    trapped(model)
    with pytest.raises(ValueError, match="Expected parameter loc"):
        model(models.batch())
    assert blamed(rig.why()) == (0, "1", "forward", "nan")


def test_the_faulty_call_of_a_reused_module_is_numbered(rig, trapped):
    model, optimizer = trapped(models.Loop(50))
    model.cell.calls = []
    model.cell.register_forward_hook(
        lambda cell, _, y: cell.calls.append(1) or y * (math.nan if len(cell.calls) == 32 else 1)
    )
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
def test_a_budget_that_holds_only_the_batch_is_enough(rig, trapped, fault):
    model, optimizer = trapped(models.Net(), keep_bytes=300)
    plant = models.at(1, model.blocks[0].spot, "function", getattr(models, fault))
    models.train(model, optimizer, 2, plant)
    finding = rig.why()
    assert (finding.step, finding.module) == (1, "blocks.0.spot")
    assert finding.inputs[0].saved


def test_a_budget_too_small_for_the_batch_is_named(rig, trapped):
    model, optimizer = trapped(models.Net(), keep_bytes=100)
    models.train(model, optimizer, 2, lambda step, x: step and x.fill_(math.nan))
    assert (rig.why().step, "larger than keep_bytes" in str(rig.why())) == (1, True)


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
    assert "Step 0, in the forward pass: log in blocks.1.spot (Apply) made NaN" in record.message
    assert "No listener confirmed" in record.message


@pytest.mark.parametrize(
    ("trap", "clips", "reads"), [(False, False, 0), (True, False, 1), (True, True, 2)]
)
def test_the_host_waits_at_most_twice_a_step(rig, monkeypatch, trap, clips, reads):
    def counted(original):
        return lambda tensor: calls.append(original) or original(tensor)

    calls = []
    monkeypatch.setattr("dbgstream.torch.capture._checks.reads_are_free", lambda scalars: False)
    model = models.Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rig.attach(model, optimizer=optimizer, trap=trap)
    models.train(model, optimizer, 4)
    for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)), raising=False)
    for _ in range(3):
        for _ in range(4):
            model(models.batch()).square().mean().backward()
        if clips:
            torch.nn.utils.clip_grad_value_(model.parameters(), 1.0)
        optimizer.step()
    assert len(calls) == 3 * reads


def test_code_between_two_modules_is_not_taken_for_the_data(rig, trapped):
    model, _ = trapped(models.mlp())
    model.b(models.log_of_negative(model.a(models.batch()))).sum().backward()
    rig.dbg.step()
    finding = rig.why()
    assert blamed(finding) == (0, "loss", "forward", "nan")
    assert finding.culprit.code == "return (x - 1000).log()"


def test_a_tensor_whose_memory_the_job_has_freed_is_not_read(rig, trapped):
    model, _ = trapped(models.Net())
    model.blocks[1].spot.function = models.log_of_negative
    inputs = []
    model.blocks[1].spot.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    model.head.register_forward_hook(lambda *_: [inputs[0].untyped_storage().resize_(0), None][1])
    model(models.batch())
    rig.dbg.step()
    finding = rig.why()
    assert blamed(finding) == (0, "blocks.1.spot", "forward", "nan")
    x = models.batch()
    model.blocks[0].spot.function = models.log_of_negative
    model(x)
    x.untyped_storage().resize_(0)
    assert "the job has freed its data" in str(
        dbgstream.Finding.from_json(rig.notes("trap")[-1].data)
    )


def test_a_parameter_outside_the_model_is_checked_too(rig, trapped):
    model, temperature = models.mlp(), nn.Parameter(torch.ones(()))
    _, optimizer = trapped(model, torch.optim.SGD([*model.parameters(), temperature], 0.01))

    def loss_of(step, output):
        return (output * temperature).square().mean() + (temperature * (step != 1)).sqrt()

    models.train(model, optimizer, 3, loss_of=loss_of)
    assert (*blamed(rig.why()), rig.why().culprit.op) == (1, "loss", "backward", "nan", "sqrt")


def test_a_report_mentions_eval_mode_and_an_edit_at_a_pause(rig, trapped):
    model, _ = trapped(models.mlp().eval())
    rig.edit("a", lambda: model(models.batch()), lambda value: value * math.nan)
    rig.dbg.step()
    assert {"The model was in eval mode.", "In this step a pause edited a."} <= {*rig.why().details}


def test_a_fatal_recurrence_is_mentioned(rig, trapped):
    model, optimizer = trapped(
        nn.Sequential(nn.Linear(4, 4), models.Apply(lambda x: (x + 6).sqrt()))
    )
    good = copy.deepcopy(model.state_dict())

    def plant(step, x):
        if step == 4:
            model.load_state_dict(good)
        x.mul_(100 if step in (3, 8) else 1)

    models.train(model, optimizer, 11, plant)
    assert (rig.why().step, rig.why().repeats) == (3, (8,))
    assert rig.notes("coverage")[-1].data["repeats"][0]["fatal_step"] == 8


@pytest.mark.parametrize("collected", [False, True])
def test_a_rerun_notebook_cell_gets_its_own_report(rig, collected):
    kept = []
    for bad in (3, 1):
        model = nn.Sequential(nn.Linear(4, 4), models.Apply(lambda x: (x + 6).sqrt()))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        rig.attach(model, optimizer=optimizer, trap=True)
        kept += [] if collected else [model, optimizer]
        gc.collect()
        models.train(
            model, optimizer, 5, lambda step, x, bad=bad: x.mul_(100 if step == bad else 1)
        )
    assert [(note.step, note.data["module"]) for note in rig.notes("trap")] == [(3, "1"), (6, "1")]


def test_threads_with_a_trap_each_do_not_wait_for_one_another(rig):
    gate = threading.Barrier(4)

    def job(number):
        model = nn.Sequential(models.Apply(models.log_of_negative), nn.Linear(4, 1))
        with dbgstream.connect_sync(rig.url, rank=number) as dbg:
            with adapter.attach(model, dbg, trap=True):
                dbg.ready()
                gate.wait(DEADLINE)
                model(models.batch()).sum().backward()
                gate.wait(DEADLINE)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(4), timeout=DEADLINE))
    assert sorted((note.rank, note.data["module"]) for note in rig.notes("trap")) == [
        (rank, "0") for rank in range(4)
    ]


def test_replays_that_overlap_leave_the_settings_of_the_process_as_they_were(rig):
    backend = models.CountingBackend()
    torch.compile(torch.cos, backend=backend)(torch.ones(1))
    filters = list(warnings.filters)
    first_is_in, second_is_in, first_is_out = (threading.Event() for _ in range(3))

    def job(number, is_in, waits_for):
        calls = []

        def spoil(x):
            calls.append(x)
            if len(calls) > 1:  # in the replay
                is_in.set()
                assert waits_for.wait(DEADLINE)
            return models.log_of_negative(x)

        model = nn.Sequential(models.Apply(spoil), nn.Linear(4, 1))
        with dbgstream.connect_sync(rig.url, rank=number) as dbg:
            with adapter.attach(model, dbg, trap=True):
                dbg.ready()
                model(models.batch())
        first_is_out.set()

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(job, 0, first_is_in, second_is_in)
        assert first_is_in.wait(DEADLINE)
        pool.submit(job, 1, second_is_in, first_is_out).result(DEADLINE)
        first.result(DEADLINE)
    assert [note.data["culprit"]["op"] for note in rig.notes("trap")] == ["log", "log"]
    assert warnings.filters == filters
    torch.compile(torch.sin, backend=backend)(torch.ones(1))
    torch.compiler.reset()
    assert len(backend.graphs) == 2


def test_a_device_assert_is_reported_from_what_is_known(rig):
    def tripped(x):
        raise RuntimeError("CUDA error: device-side assert triggered")

    rig.attach(model := nn.Sequential(nn.Linear(4, 4), models.Apply(tripped)), trap=True)
    with pytest.raises(RuntimeError, match="device-side"):
        model(models.batch())
    assert [(each.name, each.shape) for each in rig.why().inputs] == [("input/0", (3, 5, 4))]


@pytest.mark.parametrize("backward_passes", [1, 2])
def test_an_optimizer_stepped_once_for_each_group_makes_one_step(rig, backward_passes):
    model = models.mlp()
    groups = [{"params": list(part.parameters())} for part in (model.a, model.b)]
    optimizer = torch.optim.SGD(groups, 0.1)
    rig.attach(model, optimizer=optimizer, trap=True)
    for _ in range(3):
        for number, group in enumerate(groups):
            if backward_passes == 2:
                optimizer.zero_grad()
                model(models.batch()).sum().backward(inputs=group["params"])
            elif not number:
                model(models.batch()).sum().backward()
            optimizer.step()
    assert rig.dbg.current_step == 3
