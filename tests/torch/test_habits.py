"""Ways in which real training code differs from the textbook loop."""

import math
import threading
import weakref
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, blamed, models, nn, torch

pytestmark = pytest.mark.peer("torch")


def batch(bad=False, row=2):
    x = torch.randn(8, 4)
    x[row, 1] = math.nan if bad else 0
    return x


def updates(model, optimizer):
    """Steps the optimizer, and tells whether that changed the weights."""
    before = [parameter.clone() for parameter in model.parameters()]
    optimizer.step()
    return not all(map(torch.equal, before, model.parameters()))


@pytest.fixture
def job(rig):
    def attach(model=None, on_fault="skip", **options):
        model = models.mlp() if model is None else model
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.01)
        rig.attach(model, optimizer=optimizer, trap=True, on_fault=on_fault, **options)
        return model, optimizer

    return attach


def test_gradients_from_autograd_grad_are_skipped_once(rig, reads, job):
    model, optimizer = job()
    made = []
    for step in range(6):
        gradients = torch.autograd.grad(model(batch(step == 3)).sum(), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient.clone()
        made.append(updates(model, optimizer))
    assert made == [True, True, True, False, True, True]
    assert (*blamed(rig.why()), rig.why().action) == (3, "input", "forward", "data", "skipped")
    assert "Later faults" not in str(rig.why())


@pytest.mark.parametrize(("bad", "expected"), [(0, [False, False]), (1, [True, False])])
def test_a_skip_ends_with_its_step(job, bad, expected):
    pairs, made = [job(prefix="critic"), job(prefix="generator")], []
    for step in range(5):
        for number, (model, optimizer) in enumerate(pairs):
            optimizer.zero_grad()
            model(batch((step, number) == (2, bad))).sum().backward()
            made.append(updates(model, optimizer))
    assert made == [True] * 4 + expected + [True] * 4


def test_gradients_can_be_used_after_a_skip(job):
    model, optimizer = job()
    model(batch(bad=True)).sum().backward()
    optimizer.step()
    assert [parameter.grad.norm() for parameter in model.parameters()] == [0] * 4


def test_a_step_that_the_job_drops_itself_costs_no_other(rig, reads, job):
    model, optimizer = job()
    made = []
    for step in range(6):
        optimizer.zero_grad()
        model(batch(step == 3)).square().mean().backward()
        is_finite = nn.utils.clip_grad_norm_(model.parameters(), 1).isfinite()
        made.append(bool(is_finite) and updates(model, optimizer))
    assert made == [True, True, True, False, True, True]
    assert "the job itself left the update out" in str(rig.why())


def test_statistics_are_put_back_when_the_job_gives_up_on_a_loss(job):
    model, optimizer = job(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)))
    for step in range(6):
        loss = model(batch(step == 3)).square().mean()
        if loss.isfinite():
            loss.backward()
            assert updates(model, optimizer)
    assert (model[0].num_batches_tracked, model[0].running_mean.isfinite().all()) == (5, True)


@pytest.mark.parametrize("where", ["loss", "attribute"])
def test_a_skip_puts_back_statistics_that_are_no_buffers_of_the_model(job, where):
    centring = models.Centring(buffer=where == "loss")
    model, optimizer = job(nn.Sequential(models.mlp(), *[centring] * (where == "attribute")))
    loss_of = centring if where == "loss" else nn.Identity()
    made = []
    for step in range(6):
        optimizer.zero_grad()
        loss_of(model(batch(step == 3))).square().mean().backward()
        made.append(updates(model, optimizer))
    assert made == [True, True, True, False, True, True]


def test_a_replay_leaves_a_momentum_encoder_and_a_long_list_alone(rig):
    def run(trapped):
        torch.manual_seed(0)
        model = models.Momentum()
        if trapped:
            rig.attach(model, trap=True)
        for step in range(5):
            model(batch(step == 3)).sum().backward()
        return [*model.parameters(), len(model.history)]

    plain = run(False)
    torch.testing.assert_close(run(True), plain, rtol=0, atol=0)
    assert rig.why().reproduced


def test_a_replay_repeats_no_draw_of_another_thread(rig, job):
    draws = []

    def draw_meanwhile(x):
        if x.isnan().any():
            thread = threading.Thread(target=lambda: draws.append(np.random.rand()))
            thread.start()
            thread.join(DEADLINE)
        return x * 1

    model, optimizer = job(nn.Sequential(nn.Linear(4, 4), models.Apply(draw_meanwhile)))
    models.train(model, optimizer, 5, lambda step, x: step == 3 and x.fill_(math.nan))
    assert len({*draws, np.random.rand()}) == len(draws) + 1 > 2


@pytest.mark.parametrize("copied", [False, True])
def test_memory_that_another_library_has_unmapped_is_not_read(rig, job, copied):
    model, optimizer = job(nn.Sequential(nn.Identity(), nn.Dropout(), nn.Linear(4, 1)))
    for step in range(3):
        memory = SharedMemory(create=True, size=1 << 20)
        array = np.ndarray((8, 4), np.float32, buffer=memory.buf)
        array[1, 1] = math.nan if step == 2 else 0
        output = model(torch.from_numpy(array).clone() if copied else torch.from_numpy(array))
        del array
        memory.close()
        memory.unlink()
        output.sum().backward()
        optimizer.step()
    assert (*blamed(rig.why()), rig.why().samples) == (2, "input", "forward", "data", (1,))


@pytest.mark.parametrize(("training", "grad"), [(True, False), (False, True), (False, False)])
def test_collected_predictions_do_not_keep_their_batches(job, training, grad):
    model, _ = job(nn.Linear(1 << 15, 1), "continue")
    model(torch.zeros(1 << 15))
    predictions, batches = [], []
    with torch.set_grad_enabled(grad):
        for _ in range(60):
            x = torch.zeros(8, 1 << 15)  # 1 MiB
            batches.append(weakref.ref(x))
            predictions.append(model.train(training)(x).detach())
    assert sum(each() is not None for each in batches) <= 32


def test_predictions_are_checked_though_training_detached_them(rig, job):
    class Both(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return (y.detach(), y.sum()) if self.training else (y,)

    model, optimizer = job(Both(4, 1))
    model(batch())[1].backward()
    optimizer.step()
    with torch.no_grad():
        model.eval()(batch(bad=True))
    assert blamed(rig.why()) == (1, "input", "forward", "data")


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize("collate", [None, lambda items: torch.stack(items[::-1])])
def test_an_index_in_the_dataset_is_a_fact_only_if_the_order_is_kept(rig, job, collate, workers):
    model, optimizer = job()
    data = torch.randn(40, 4)
    data[29, 0] = math.nan
    split = torch.utils.data.Subset(data, range(8, 40))
    options = {"num_workers": workers, "multiprocessing_context": "fork" if workers else None}
    for x in torch.utils.data.DataLoader(split, 8, shuffle=True, collate_fn=collate, **options):
        model(x).sum().backward()
        optimizer.step()
    assert rig.why().dataset_indices == (() if collate else (29,))
    assert ("if collate_fn keeps the order" in str(rig.why())) == bool(collate)


def test_a_row_is_not_taken_from_a_batch_that_has_replaced_the_bad_one(rig, reads, job):
    (model, optimizer), stage = job(), torch.zeros(8, 4)
    for step in range(3):
        for row in (2, 5):
            model(stage.copy_(batch(step == 2, row))).sum().backward()
        optimizer.step()
    assert (rig.why().step, rig.why().samples) in ((2, (2,)), (2, ()))


def test_fast_weights_are_not_mistaken_for_the_models_own(rig, job):
    model, optimizer = job(models.UsesKeywords(), "continue")
    fast = {"inner.weight": model.inner.weight - 2}
    torch.func.functional_call(model, fast, torch.ones(4)).sum().backward()
    optimizer.step()
    assert blamed(rig.why()) == (0, "inner", "forward", "nan")


def test_a_sparse_argument_is_replayed(rig, job):
    class Graph(nn.Linear):
        def forward(self, x, adjacency):
            return models.log_of_negative(torch.sparse.mm(adjacency, super().forward(x)))

    model, optimizer = job(Graph(4, 1))
    model(batch(), torch.eye(8).to_sparse()).sum().backward()
    optimizer.step()
    assert rig.why().culprit.op == "log"


def test_float16_without_a_scaler_or_an_optimizer_is_no_excuse(rig):
    rig.attach(model := models.mlp(), trap=True)
    with torch.autocast("cpu", torch.float16):
        models.root_of_zero(model(batch()).float()).sum().backward()
    assert (*blamed(rig.why()), rig.why().culprit.op) == (0, "loss", "backward", "nan", "sqrt")


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("atanh", lambda y: (y * 0 + 1).atanh()),
        ("pow", lambda y: (y * 0).pow(-0.5)),
        ("logdet", lambda y: (y[:2] * 0).logdet()),
    ],
)
def test_a_pole_is_no_overflow(rig, job, op, function):
    model, optimizer = job()
    function(model(batch())).mean().backward()
    optimizer.step()
    assert rig.why().summary == f"{op} in the code that computes the loss gave an infinity."


def test_an_optimizer_that_is_not_known_yet_still_skips(rig):
    model = models.mlp()
    rig.attach(model, on_fault="skip")
    model(batch(bad=True)).sum().backward()
    assert not updates(model, torch.optim.SGD(model.parameters(), 0.1))


def test_a_stop_at_a_repeat_is_in_the_report(rig, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, optimizer = job()
    models.train(model, optimizer, 8, lambda step, x: step % 2 and x.fill_(math.nan))
    rig.call(rig.listener.set_trap, on_fault="stop")
    with pytest.raises(dbgstream.Stopped) as stopped:
        models.train(model, optimizer, 1, lambda step, x: x.fill_(math.nan))
    assert "At step 8, the job was stopped" in str(rig.why())
    assert stopped.value.path in str(rig.why())


def test_ctrl_c_in_our_own_code_leaves_the_trap_working(rig, job, monkeypatch):
    def interrupted(*arguments):
        raise KeyboardInterrupt

    model, optimizer = job()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("dbgstream.torch.watch._edges.Edges.enter", interrupted)
        model(batch())
    model(batch(bad=True)).sum().backward()
    assert not updates(model, optimizer)
    assert rig.why().samples == (2,)
