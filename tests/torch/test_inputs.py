"""The model's input by name, and the edges between modules."""

import copy
import gc
import weakref

import numpy as np
import pytest

from tests.torch.support import assert_same, models, nn, torch

pytestmark = pytest.mark.peer("torch")


def edges(rig):
    return {name: set(each.inputs) for name, each in rig.names().items() if each.inputs}


def wired(forward, **children):
    model = type("Wired", (nn.Module,), {"forward": forward})()
    for name, child in children.items():
        model.add_module(name, child)
    return model


@pytest.fixture
def rig(rig):
    torch.compiler.reset()  # what earlier tests have compiled
    yield rig
    torch.compiler.reset()


@pytest.mark.parametrize(("prefix", "start"), [("", "input"), ("critic", "critic/input")])
def test_arguments_arrive_by_position_and_by_key_from_the_first_call(rig, prefix, start):
    model = wired(lambda self, x, extra: self.a(x + extra["shift"]), a=nn.Linear(4, 2))
    rig.attach(model, prefix=prefix)
    rig.watch(f"{start}/*")
    x, shift = torch.randn(3, 4), torch.randn(4)
    model(x, extra={"shift": shift})
    assert_same(rig.value(f"{start}/0"), x)
    assert_same(rig.value(f"{start}/extra/shift"), shift)
    assert (len(rig.events()), rig.notices()) == (2, [])


def test_a_watch_on_the_input_opens_and_closes_between_surveys(rig):
    model = models.mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    rig.attach(model, optimizer=optimizer)
    models.train(model, optimizer, 4)
    rule = rig.watch("input/0")
    models.train(model, optimizer, 2)
    rig.unwatch(rule)
    models.train(model, optimizer, 2)
    assert [event.step for event in rig.events()] == [4, 5]


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    store = f"file://{tmp_path}/store"
    yield lambda: torch.distributed.init_process_group("gloo", store, rank=0, world_size=1)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("form", ["plain", "keyword", "compiled", "ddp"])
def test_repairing_bad_data_at_a_pause_saves_the_step(rig, group, form):
    def step(call, optimizer, x):
        (call(input=x) if form == "keyword" else call(x)).square().mean().backward()
        optimizer.step()

    model, x = models.mlp(), models.batch()
    expected = copy.deepcopy(model)
    x[1, 2, 3] = torch.nan
    step(expected, torch.optim.SGD(expected.parameters(), 0.1), x.nan_to_num())
    optimizer, run = torch.optim.SGD(model.parameters(), 0.1), model
    if form == "compiled":
        run = torch.compile(model, backend="eager", fullgraph=True)
    if form == "ddp":
        group()
        run = nn.parallel.DistributedDataParallel(model)
    rig.attach(model, optimizer=optimizer, trap=True)
    rig.edit("input/*", lambda: step(run, optimizer, x), np.nan_to_num)
    assert all(map(torch.equal, model.parameters(), expected.parameters()))
    assert rig.notes("trap") == []
    assert x.isnan().sum() == 1


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_edges_follow_functions_residuals_tuples_and_repeated_calls(rig, mode):
    def forward(self, ids, scale):
        x = self.embed(ids + 1)
        sequence, (hidden, _) = self.rnn(x.tanh().to(scale))
        x = x + self.twice(self.twice(sequence) * scale)
        table = torch.zeros_like(sequence)
        table[:1].copy_(self.side(hidden))
        return {"y": self.head(torch.cat([x, x])), "table": table}

    linears = {name: nn.Linear(4, 4) for name in ("twice", "side", "head", "unused")}
    model = wired(forward, embed=nn.Embedding(9, 4), rnn=nn.LSTM(4, 4), **linears)
    given = torch.tensor([1, 2, 3]), torch.rand(4)
    with getattr(torch, mode)():
        plain = model(*given)
        rig.attach(model)
        assert all(map(torch.equal, model(*given).values(), plain.values()))
    expected = {name: {"embed"} for name in ("rnn", "rnn/0", "rnn/1/0", "rnn/1/1")} | {
        "embed": {"input/0"},
        "twice": {"rnn/0", "twice", "input/1"},
        "side": {"rnn/1/0"},
        "head": {"embed", "twice"},
        "output/y": {"head"},
        "output/table": {"side"},
        "output": {"head", "side"},
    }
    if mode == "inference_mode":  # there a view does not know its base
        expected |= {"output/table": {"input/0", "input/1"}}
        expected |= {"output": {"head", "input/0", "input/1"}}
    assert edges(rig) == expected
    assert rig.names()["head"].shape == (6, 4)


def test_tracing_keeps_fused_kernels_and_no_tensor_and_ends_with_an_error(rig):
    def forward(self, x):
        hidden = self.a(x)
        seen.append(weakref.ref(hidden))
        return self.b(self.layer(hidden) * 2)

    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = wired(forward, a=nn.Linear(4, 4), layer=layer, b=nn.Linear(4, 2)).eval()
    x, seen = models.batch(), []
    with torch.no_grad():
        plain = model(x)
        rig.attach(model)
        assert torch.equal(model(x), plain)
        with pytest.raises(RuntimeError):
            model(torch.ones(5))
    assert edges(rig) == {"a": {"input/0"}, "layer": {"a"}, "b": {"layer"}, "output": {"b"}}
    gc.collect()
    assert [each() for each in seen] == [None, None]
    assert not torch.overrides.has_torch_function((x,))


@pytest.mark.parametrize("place", ["model", "script"])
def test_a_weighted_l1_loss_keeps_its_weights(rig, place):
    """PyTorch leaves them out when it hands the call to a function mode."""

    def loss(y):
        return nn.functional.l1_loss(y, torch.zeros(2), weight=torch.tensor([1.0, 9.0]))

    def forward(self, x):
        return loss(self.a(x)) if place == "model" else self.a(x)

    def run():
        return model(torch.ones(4)) if place == "model" else loss(model(torch.ones(4)))

    model = wired(forward, a=nn.Linear(4, 2))
    plain = run()
    rig.attach(model, trap=True)
    assert torch.equal(run(), plain)


def test_only_surveys_that_meet_new_modules_are_traced(rig):
    def forward(self, x, late):
        traced.append(torch.overrides.has_torch_function((x,)))
        return self.late(x) if late else self.early(x)

    model, traced = wired(forward, early=nn.Linear(4, 4), late=nn.Linear(4, 4)), []
    rig.attach(model)
    for number in range(200):
        model(torch.ones(4), number > 100)
    assert [number for number, each in enumerate(traced) if each] == [0, 1, 129, 192]
    assert edges(rig)["late"] == {"input/0"}


def test_why_walks_the_edges_past_a_branch_that_arrived_between(rig):
    def forward(self, x):
        left, right = self.left(x), self.right(x)
        return self.log(left) + right

    log = models.Apply(models.log_of_negative)
    model = wired(forward, left=nn.Linear(4, 4), right=nn.Linear(4, 4), log=log)
    rig.attach(model)
    rig.watch("*", mode="stats")
    model(models.batch()).sum().backward()
    finding = rig.why()
    assert (finding.module, [each.name for each in finding.inputs]) == ("log", ["left"])


def test_why_still_names_the_module_that_spoiled_a_gradient(rig):
    model = models.Net()
    model.blocks[1].spot.function = models.root_of_zero
    rig.attach(model)
    rig.watch("*", mode="stats")
    model(models.batch()).sum().backward()
    assert (rig.why().module, rig.why().pass_) == ("blocks.1.spot", "backward")
