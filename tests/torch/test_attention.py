"""Attention logits, which no module returns, against logits computed by hand."""

import copy

import pytest

import dbgstream
from tests.torch.support import nn, torch

pytestmark = pytest.mark.peer("torch")


def network(how):
    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.kv, self.scale = nn.Linear(8, 16), nn.Linear(8, 16), 0.5

        def split(self, x):
            q = self.q(x).unflatten(-1, (4, 4)).transpose(1, 2)
            return q, *self.kv(x).unflatten(-1, (2, 2, 4)).permute(2, 0, 3, 1, 4)

        def logits(self, x):
            q, k, _ = self.split(x)
            return q @ k.repeat_interleave(2, 1).mT * self.scale

        def forward(self, x):
            q, k, v = self.split(x)
            if how == "fused":
                attend = nn.functional.scaled_dot_product_attention
                return attend(q, k, v, scale=self.scale, enable_gqa=True)
            mask = torch.tensor([0, 0, 0, 0, 0, -1e4 if how == "filled" else -torch.inf])
            return (self.logits(x) + mask).softmax(-1) @ v.repeat_interleave(2, 1)

    return nn.Sequential(Attention(), nn.Linear(4, 1))


def train(model, optimizer, steps, growth=1.0):
    """Returns each step's logits."""
    torch.manual_seed(1)
    logits = []
    for _ in range(steps):
        x = torch.randn(3, 6, 8)
        with torch.no_grad():
            logits.append(copy.deepcopy(model[0]).logits(x))
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        model[0].scale *= growth
    return logits


@pytest.mark.parametrize("how", ["fused", "masked", "filled"])
def test_the_top_logit_is_recorded_and_training_is_unchanged(rig, how):
    model = network(how)
    plain = copy.deepcopy(model)
    logits = train(plain, torch.optim.SGD(plain.parameters(), 0.01), 40)[8]
    logits = logits[0, ..., : 6 if how == "fused" else 5]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    rig.attach(model, optimizer=optimizer, trap=True, vitals=True)
    train(model, optimizer, 40)
    rig.sync()
    assert all(map(torch.equal, model.parameters(), plain.parameters()))
    series = rig.listener.recording.vitals("0/attention_logit")
    expected = (logits.amax(-1) - logits.mean(-1)).max().item()
    assert series.values[series.steps == 8] == pytest.approx([expected], rel=1e-5)
    assert dbgstream.check(rig.listener.recording) == []


@pytest.mark.parametrize("how", ["fused", "masked"])
def test_logits_that_explode_behind_a_bounded_output_are_diverging(rig, how):
    model = network(how)
    optimizer = torch.optim.SGD(model.parameters(), 0.001)
    rig.attach(model, optimizer=optimizer, vitals=True)
    train(model, optimizer, 50, growth=1.3)
    rig.sync()
    (symptom,) = [each for each in dbgstream.check(rig.listener.recording) if each.kind != "spike"]
    assert (symptom.kind, symptom.names) == ("diverging", ("0",))


def test_an_error_in_attention_leaves_no_mode_behind(rig):
    model = network("fused")
    rig.attach(model, vitals=True)
    with pytest.raises(RuntimeError):
        model(torch.randn(3, 6, 7))
    assert not torch.overrides.has_torch_function((torch.ones(1),))
