"""Names, values, pauses and steps of an attached model."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import dbgstream
from tests.torch.support import DEADLINE, adapter, assert_same, models, nn, torch

pytestmark = pytest.mark.peer("torch")


def test_all_names_are_declared_at_once(rig):
    rig.attach(model := models.mlp())
    names = rig.names()
    tensors = ["output", "a", "act", "b", "a.weight", "a.bias", "b.weight", "b.bias"]
    assert set(names) == {name + suffix for name in tensors for suffix in ("", "/grad")}
    assert (names["act"].kind, names["a.weight"].shape) == ("Tanh", (6, 4))
    model(torch.ones(3, 4))
    assert (rig.names()["act"].dtype, rig.names()["act"].shape) == ("float32", (3, 6))


def test_outputs_parameters_and_gradients_match_a_calculation_by_hand(rig):
    model, x = models.mlp(), models.batch()
    a, b = copy.deepcopy(model.a), copy.deepcopy(model.b)
    expected = {"a": (hidden := a(x)), "act": (active := hidden.tanh()), "b": (out := b(active))}
    expected |= {"output": out, "a.weight": a.weight, "b.bias": b.bias}
    gradients = torch.autograd.grad(out.square().sum(), list(expected.values()))
    expected |= {f"{name}/grad": g for name, g in zip(list(expected), gradients, strict=True)}
    rig.attach(model)
    rig.watch("*")
    model(x).square().sum().backward()
    for name, tensor in expected.items():
        assert_same(rig.value(name), tensor)


def test_gates_open_and_close_while_training_runs(rig):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer)
    models.train(model, optimizer, 3)
    rules = [rig.watch("act/grad"), rig.watch("a.weight*", every=2)]
    models.train(model, optimizer, 2)
    for rule in rules:
        rig.unwatch(rule)
    models.train(model, optimizer, 2)
    seen = [(event.step, event.name) for event in rig.events()]
    assert seen == [(3, "act/grad"), (4, "a.weight"), (4, "act/grad"), (4, "a.weight/grad")]
    assert rig.notices() == []


def test_detaching_leaves_nothing_behind(rig):
    originals = nn.Module.__dict__["__call__"], torch.amp.GradScaler.scale
    model = models.mlp()
    rig.watch("*")
    attachment = rig.attach(model, trap=True)
    pending = model(models.batch())
    attachment.detach()
    attachment.detach()
    before = len(rig.events())
    (pending.sum() * torch.nan).backward()
    model(models.batch())
    assert (len(rig.events()), rig.notes("trap")) == (before, [])
    assert (nn.Module.__dict__["__call__"], torch.amp.GradScaler.scale) == originals
    assert not any(p._backward_hooks or p._post_accumulate_grad_hooks for p in model.parameters())


def test_every_leaf_of_a_nested_output_has_a_name_in_both_passes(rig):
    model = models.UsesKeywords()
    rig.attach(model)
    x = torch.rand(4) + 1
    model(x)
    leaves = ["inner/y", "inner/pair/0", "inner/pair/1", "inner/box/0/item"]
    assert {name for name in rig.names() if name.startswith("inner/")} == {
        "inner/grad",
        *leaves,
        *(f"{leaf}/grad" for leaf in leaves),
    }
    rig.watch("inner/*")
    model(x).sum().backward()
    assert_same(rig.value("inner/pair/1"), (x * 3).log() * 3)
    assert [rig.value(f"{leaf}/grad")[0] for leaf in leaves] == [32, 2, 3, 4]


@pytest.mark.parametrize(("leaf", "change"), [("y", 1), ("pair/1", 3), ("box/0/item", 4)])
def test_a_leaf_is_edited_inside_its_containers(rig, leaf, change):
    model, x = models.UsesKeywords(), torch.ones(4)
    plain = model(x)
    rig.attach(model)
    edited = rig.edit(f"inner/{leaf}", lambda: model(x), lambda value: value + 1)
    torch.testing.assert_close(edited, plain + change)


def test_the_name_of_a_module_that_returns_several_tensors_has_them_as_slots(rig):
    model = nn.LSTM(4, 3)
    rig.attach(model, prefix="rnn")
    rules = [rig.watch("rnn"), rig.watch("rnn/grad")]
    output, (hidden, cell) = model(models.batch())
    (output.sum() + 2 * hidden.sum() + 3 * cell.sum()).backward()
    for slot, tensor in enumerate([output, hidden, cell]):
        assert_same(rig.value("rnn", slot=slot), tensor)
        assert_same(rig.value("rnn/grad", slot=slot), torch.full_like(tensor, slot + 1))
    assert (len(rig.events()), rig.notices()) == (6, [])

    def sent(pattern, **filters):
        while rules:
            rig.unwatch(rules.pop())
        rules.append(rig.watch(pattern, **filters))
        rig.dbg.step()
        model(models.batch())
        events = rig.events(step=rig.dbg.current_step)
        return [(event.name, event.slot) for event in events if "." not in event.name]

    assert sent("rnn", slot=2) == [("rnn", 2)]
    assert sent("*") == [("rnn/input/0", 0), ("rnn/0", 0), ("rnn/1/0", 0), ("rnn/1/1", 0)]


def test_a_break_on_such_a_name_edits_its_tensor_while_everything_is_watched(rig):
    model = nn.Sequential(models.Apply(lambda x: {"none": None, "y": x + 1}))
    rig.attach(model)
    rig.watch("*", mode="stats")
    assert rig.edit("0", lambda: model(torch.ones(1)), lambda value: value * 5)["y"] == 10


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_autograd_carries_on_from_an_edited_activation(rig, reentrant):
    model, x = models.Net(reentrant).eval(), models.batch()
    twin = copy.deepcopy(model)
    twin.blocks[0].spot.function = lambda hidden: hidden + (1 - hidden).detach()
    twin(x).square().sum().backward()
    rig.attach(model)
    rig.edit("blocks.0.spot", lambda: model(x).square().sum().backward(), np.ones_like)
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)


@pytest.mark.parametrize("name", ["act/grad", "a.weight/grad"])
def test_an_edited_gradient_is_what_the_weights_get(rig, name):
    model = models.mlp()
    rig.attach(model)
    rig.edit(name, lambda: model(models.batch()).sum().backward(), np.zeros_like)
    assert not model.a.weight.grad.any()
    assert model.b.weight.grad.all()
    assert bool(model.a.bias.grad.any()) == (name == "a.weight/grad")


def test_an_edited_parameter_stays_edited(rig):
    model = models.mlp()
    rig.attach(model)
    output = rig.edit("b.weight", lambda: model(torch.ones(4)), np.zeros_like)
    assert torch.equal(output, model.b.bias)
    assert not model.b.weight.any()


def test_stepping_from_a_pause_reaches_the_next_module(rig):
    model = models.mlp()
    rig.attach(model)
    with ThreadPoolExecutor(1) as pool, rig.entered(rig.listener.breakpoints("a")) as pauses:
        running = pool.submit(model, models.batch())
        rig.call(rig.next_pause(pauses).step)
        pause = rig.next_pause(pauses)
        assert pause.event.name == "act"
        rig.call(pause.resume)
        running.result(DEADLINE)


def test_an_output_changed_in_place_keeps_its_value_and_its_gradient(rig):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)), models.batch()
    before = model[0](x)
    rig.attach(model)
    rig.watch("0*")
    model(x).sum().backward()
    assert_same(rig.value("0"), before)
    assert_same(rig.value("0/grad"), (before > 0).float())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sends_each_tensor_once(rig, reentrant):
    model = models.Net(reentrant)
    rig.attach(model)
    rig.watch("blocks.0.down*")
    model(models.batch()).sum().backward()
    parts = ["", ".weight", ".bias"]
    expected = [f"blocks.0.down{part}{suffix}" for part in parts for suffix in ("", "/grad")]
    assert sorted(event.name for event in rig.events()) == sorted(expected)


def test_calls_are_numbered_within_a_step(rig):
    model = models.Loop(3)
    rig.attach(model)
    rig.watch("cell")
    rig.watch("cell/grad")
    for _ in range(2):
        model(torch.ones(4)).sum().backward()
        rig.dbg.step()
    assert [event.iteration for event in rig.events()] == [0, 1, 2, 2, 1, 0] * 2


def test_accumulated_gradients_are_sent_as_they_stand(rig):
    model = models.mlp()
    rig.attach(model)
    rig.watch("b.bias/grad")
    for _ in range(3):
        model(torch.ones(4)).sum().backward()
    assert [(e.iteration, e.value[0]) for e in rig.events()] == [(0, 1), (1, 2), (2, 3)]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "int8", "bool"])
def test_narrow_dtypes_arrive_bit_for_bit(rig, dtype):
    model = nn.Sequential(models.Apply(lambda x: x.to(getattr(torch, dtype))))
    rig.attach(model, trap=True)
    rig.watch("0")
    output = model(torch.linspace(0, 120, 4096))
    (event,) = rig.events()
    assert event.dtype == dtype
    assert event.value.tobytes() == output.view(torch.uint8).numpy().tobytes()
    assert event.stats.mean == pytest.approx(output.double().mean().item())


def test_assertions_check_the_values_of_a_sparse_gradient(dbg_sync_publisher, dbg_tensors):
    model = nn.Sequential(nn.Embedding(10, 2, sparse=True))
    with adapter.attach(model, dbg_sync_publisher):
        model(torch.tensor([1])).sum().backward()
        dbg_tensors.assert_no_nan()
        model(torch.tensor([1])).backward(torch.full((1, 2), torch.nan))
    with pytest.raises(AssertionError, match="NaN"):
        dbg_tensors.assert_no_nan("0.weight*")


@pytest.mark.parametrize("kind", ["sparse", "meta"])
def test_an_unrelated_slot_does_not_excuse_a_tensor(dbg_sync_publisher, dbg_tensors, kind):
    value = torch.tensor([torch.nan])
    dbg_sync_publisher.tap("x", value.to_sparse() if kind == "sparse" else value.to("meta"))
    dbg_sync_publisher.tap("x", 1.0 if kind == "sparse" else torch.ones(1), slot=1)
    with pytest.raises(AssertionError, match="cannot check 'x'"):
        dbg_tensors.assert_no_nan()


def test_a_sparse_gradient_arrives_as_values_and_indices(rig):
    model = nn.Sequential(nn.Embedding(10**6, 2, sparse=True))
    optimizer = torch.optim.SparseAdam(model.parameters())
    rig.attach(model, optimizer=optimizer, trap=True)
    rig.watch("0.weight/grad")
    model(torch.tensor([7, 3, 7])).sum().backward()
    optimizer.step()
    whole, values, indices = rig.events()
    assert (whole.shape, whole.dtype, whole.value) == ((10**6, 2), "float32", None)
    assert "sparse" in whole.missing
    assert (values.slot, values.value.tolist()) == (1, [[1, 1], [2, 2]])
    assert (indices.slot, indices.value.tolist()) == (2, [[3, 7]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("kind", ["transposed", "meta", "jagged", "nested"])
def test_odd_layouts_give_values_or_a_reason(rig, kind):
    x = torch.arange(6.0).reshape(2, 3)
    make = {
        "transposed": lambda x: x.T,
        "meta": lambda x: x.to("meta"),
        "jagged": lambda x: torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged),
        "nested": lambda x: torch.nested.nested_tensor([x, x[:1]]),
    }
    model = nn.Sequential(models.Apply(make[kind]), nn.Identity())
    rig.attach(model, trap=True)
    rig.watch("0")
    model(x)
    whole, *parts = rig.events()
    if kind == "transposed":
        assert_same(whole.value, x.T)
    elif kind == "meta":
        assert (whole.dtype, whole.shape, "meta" in whole.missing) == ("float32", (2, 3), True)
    else:
        assert (whole.dtype, whole.shape, "nested" in whole.missing) == ("float32", (2,), True)
        assert_same(parts[0].value[:2], x)


def test_two_models_and_two_optimizers_share_one_step(rig):
    pairs = [
        (model, torch.optim.SGD(model.parameters(), 0.1)) for model in (models.mlp(), models.mlp())
    ]
    for prefix, (model, optimizer) in zip(("g", "d"), pairs, strict=True):
        rig.attach(model, optimizer=optimizer, prefix=prefix)
    rig.watch("*.act")
    for _ in range(2):
        for model, optimizer in pairs:
            models.train(model, optimizer, 1)
    seen = [(event.step, event.name) for event in rig.events()]
    assert seen == [(0, "g.act"), (0, "d.act"), (1, "g.act"), (1, "d.act")]


def test_an_optimizer_that_never_steps_does_not_stop_the_count(rig):
    model = models.mlp()
    used, idle = (torch.optim.SGD(part.parameters(), 0.1) for part in (model.a, model.b))
    rig.attach(model, optimizer=[used, idle])
    models.train(model, used, 4)
    assert rig.dbg.current_step == 4


def test_a_step_that_calls_its_base_counts_once(rig):
    class Derived(torch.optim.SGD):
        def step(self):
            super().step()

    model = models.mlp()
    torch.optim.SGD(model.parameters(), 0.1)
    optimizer = Derived(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer)
    models.train(model, optimizer, 3)
    assert rig.dbg.current_step == 3


def test_steps_go_on_after_one_has_raised(rig):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    models.train(model, optimizer, 2)
    assert rig.dbg.current_step == 2


def test_modules_added_later_are_found(rig):
    model = models.mlp()
    rig.attach(model)
    rig.watch("extra*")
    model(models.batch())
    model.extra = nn.LazyLinear(3)
    output = model(models.batch())
    output.sum().backward()
    assert_same(rig.value("extra"), output)
    assert_same(rig.value("extra.weight/grad"), model.extra.weight.grad)


def test_a_child_called_output_keeps_its_name(rig):
    model = models.mlp()
    model.output, model.last = nn.Linear(2, 3), nn.Linear(3, 5)
    rig.attach(model)
    rig.watch("output*")
    model(torch.ones(4))
    assert (rig.value("output").shape, rig.value("output_").shape) == ((3,), (5,))


def test_a_watch_that_cannot_fire_says_so_once(rig):
    model = nn.TransformerEncoderLayer(8, 2, 16)
    rig.attach(model)
    rig.watch("self_attn.out_proj")
    for _ in range(3):
        model(torch.ones(2, 8))
        rig.dbg.step()
    (notice,) = rig.notices()
    assert "Nothing came from self_attn.out_proj in step 0" in notice


def test_attaching_again_replaces_the_first_attachment(rig):
    model = models.mlp()
    first = rig.attach(model)
    rig.attach(model)
    first.detach()
    rig.watch("act")
    model(models.batch())
    assert len(rig.events()) == 1


def test_attach_alone_connects_to_the_default_listener(rig, monkeypatch):
    monkeypatch.setenv("DBGSTREAM_URL", rig.url)
    rig.watch("act")
    model = models.mlp()
    with adapter.attach(model) as attachment:
        attachment.publisher.ready()
        model(models.batch())
    assert [event.name for event in rig.events()] == ["act"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "net"}, "torch.nn.Module, not a str"),
        ({"publisher": "grpc://127.0.0.1:1"}, "connect_sync"),
        ({"optimizer": 3}, "int is not a torch.optim.Optimizer"),
        ({"keep_bytes": -1}, "keep_bytes"),
        ({"prefix": None}, "prefix"),
    ],
)
def test_wrong_arguments_are_named(rig, arguments, message):
    with pytest.raises(dbgstream.InvalidArgument, match=message):
        adapter.attach(**{"model": models.mlp(), "publisher": rig.dbg, **arguments})
