"""Vitals of an attached model, against numbers computed without dbgstream."""

import copy
import json

import pytest

import dbgstream
from tests.torch.support import JOBS, adapter, cli, nn, torch

pytestmark = pytest.mark.peer("torch")


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, 1))


def train(model, optimizer, steps, bad_step=None, scaler=None):
    """Returns the loss and the gradient norm of each step."""
    torch.manual_seed(1)
    losses, norms = [], []
    for step in range(steps):
        x = torch.randn(32, 8)
        y = x[:, :1] + 0.1 * torch.randn(32, 1)
        if step == bad_step:
            y[3] = 2000
        loss = nn.functional.mse_loss(model(x), y)
        optimizer.zero_grad()
        (scaler.scale(loss) if scaler else loss).backward()
        if scaler:
            scaler.unscale_(optimizer)
        losses.append(loss.item())
        norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item())
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
    return losses, norms


def trained(rig, model, steps, bad_step=None, scaler=None, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    with adapter.attach(model, rig.dbg, optimizer=optimizer, **options):
        result = train(model, optimizer, steps, bad_step, scaler)
    rig.sync()
    return result


def same_weights(first, second):
    return all(map(torch.equal, first.parameters(), second.parameters()))


@pytest.mark.parametrize("trap", [False, True])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_numbers_are_the_jobs_own_and_training_is_unchanged(rig, reads, trap, is_scaled):
    model = network()
    plain = copy.deepcopy(model)
    scalers = [torch.amp.GradScaler("cpu", 1024) if is_scaled else None for _ in range(2)]
    losses, norms = train(plain, torch.optim.SGD(plain.parameters(), 0.05), 10, scaler=scalers[0])
    trained(rig, model, 10, scaler=scalers[1], trap=trap, vitals=True)
    vitals = rig.listener.recording.vitals
    assert same_weights(model, plain)
    assert list(vitals("loss").values) == losses
    assert list(vitals("gradient_norm").values) == pytest.approx(norms, rel=1e-5)
    assert list(vitals("learning_rate").values) == [0.05] * 10
    layers = [vitals(f"{name}/gradient_norm").values[0] for name in "03"]
    assert sum(each**2 for each in layers) ** 0.5 == pytest.approx(norms[0], rel=1e-5)
    assert list(vitals("1/rms").steps) == [0, 1, 2, 4, 8]
    if is_scaled:
        assert list(vitals("loss_scale").values) == [1024] * 10


def test_a_layers_measures(rig):
    model = nn.Sequential(nn.Linear(2, 4, bias=False), nn.ReLU())
    with torch.no_grad():
        model[0].weight.copy_(torch.tensor([[1.0, 0], [-2, 0], [-2, 0], [-4, 0]]))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with adapter.attach(model, rig.dbg, optimizer=optimizer, vitals=True):
        model(torch.tensor([[1.0, 0]])).sum().backward()
        optimizer.step()
    rig.sync()
    wanted = {"0/rms": 2.5, "0/absmax": 4, "1/dead": 0.75, "0/gradient_norm": 1}
    for name, value in (wanted | {"0/update_ratio": 0.1}).items():
        assert list(rig.listener.recording.vitals(name).values) == pytest.approx([value])


@pytest.mark.parametrize("trap", [False, True])
def test_vitals_add_no_read_to_the_traps(rig, monkeypatch, trap):
    def counted(original):
        return lambda tensor: calls.append(original) or original(tensor)

    def step():
        optimizer.zero_grad(set_to_none=False)
        for _ in range(3):
            model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()

    calls, model = [], network()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monkeypatch.setattr("dbgstream.torch.capture._checks.reads_are_free", lambda scalars: False)
    rig.attach(model, optimizer=optimizer, trap=trap, vitals=True)
    for _ in range(3):
        step()
    for name in ("item", "tolist", "numpy", "__bool__", "__float__", "__int__"):
        monkeypatch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)), raising=False)
    for _ in range(9):
        step()
    assert len(calls) == 9


def test_sampling_compiles_nothing_again(rig):
    graphs, model = [], network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    rig.attach(model, optimizer=optimizer, trap=True, vitals=True)
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    train(compiled, optimizer, 20)
    rig.sync()
    examination = dbgstream.examine(rig.listener.recording)
    assert (len(graphs), examination.symptoms) == (1, ())
    assert "inside compiled code" in str(examination)


def test_skipping_a_spike_rescues_the_run(rig, reads):
    model = network()
    plain = copy.deepcopy(model)
    set_back, _ = train(plain, torch.optim.SGD(plain.parameters(), 0.05), 70, bad_step=50)
    rescued, _ = trained(rig, model, 70, bad_step=50, skip_spikes=True)
    assert max(rescued[51:]) < 0.2
    assert not min(set_back[51:]) < 0.5
    (spike,) = dbgstream.check(rig.listener.recording)
    assert (spike.kind, spike.step, spike.samples) == ("spike", 50, (3,))
    assert "was skipped" in spike.summary
    assert list(rig.listener.recording.vitals("skipped_spike").steps) == [50]


def test_nothing_is_skipped_in_a_healthy_run(rig):
    model = network()
    plain = copy.deepcopy(model)
    train(plain, torch.optim.SGD(plain.parameters(), 0.05), 200)
    trained(rig, model, 200, skip_spikes=True)
    assert same_weights(model, plain)


def test_a_kind_can_be_muted_in_the_job(rig, caplog):
    trained(rig, network().eval(), 10, vitals=True, mute="eval_mode")
    examination = dbgstream.examine(rig.listener.recording)
    assert (examination.symptoms, caplog.messages) == ((), [])
    assert "Muted in the job: eval_mode." in examination.unseen
    with pytest.raises(dbgstream.InvalidArgument, match="'evel' is no kind"):
        adapter.attach(network(), rig.dbg, mute=["evel"])


@pytest.mark.parametrize("learns", [False, True])
def test_twenty_steps_show_a_layer_that_never_learns(dbg_sync_publisher, dbg_tensors, learns):
    model = network()
    optimizer = torch.optim.SGD((model if learns else model[3]).parameters(), 0.05)
    with adapter.attach(model, dbg_sync_publisher, optimizer=optimizer, trap=True, vitals=True):
        with pytest.raises(AssertionError, match="no training step was examined"):
            dbg_tensors.assert_healthy()
        train(model, optimizer, 20)
        if learns:
            dbg_tensors.assert_healthy()
        else:
            with pytest.raises(AssertionError, match=r"No optimizer has `0\.weight`"):
                dbg_tensors.assert_healthy()


def test_names_that_cannot_fire_say_why(rig):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.ModuleList())
    rig.attach(model)
    reasons = {name: each.unavailable for name, each in rig.names().items()}
    assert (reasons["0.weight"], reasons["0.weight/grad"]) == ("", "the parameter is frozen")
    assert reasons["1"] == reasons["1/grad"] == "the module is never called"
    model.requires_grad_(True)
    rig.watch("0.weight/grad")
    assert rig.names()["0.weight/grad"].unavailable == ""


def test_every_rank_skips_the_spike_that_one_has_seen(tmp_path):
    result = cli("run", "--skip-spikes", JOBS / "spiking_rank.py", tmp_path / "store", cwd=tmp_path)
    first, second = map(json.loads, result.stdout.splitlines())
    assert first == second
    assert first[0] == [30]
    assert "spike, step 30, rank 1" in result.stderr
