"""Small models, and faults to plant in them."""

import collections
import dataclasses
import random

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 8


class Apply(nn.Module):
    """Passes its input on, until it is given a function."""

    def __init__(self, function=None):
        super().__init__()
        self.function = function

    def forward(self, x):
        return x * 1 if self.function is None else self.function(x)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act = nn.ReLU(inplace=True)
        self.spot = Apply()
        self.drop = nn.Dropout(0.1)
        self.down = nn.Linear(2 * WIDTH, WIDTH)
        self.inline = None

    def forward(self, x):
        hidden = self.spot(self.act(self.up(self.norm(x))))
        if self.inline is not None:
            hidden = self.inline(hidden)
        return x + self.down(self.drop(hidden))


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        self.first = nn.Linear(4, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, 2)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return self.head(x)


class ZeroesMaskedRows(nn.Module):
    """The softmax of a fully masked row is NaN, which the next line throws away."""

    def __init__(self):
        super().__init__()
        self.first, self.softmax, self.spot = nn.Linear(4, 4), nn.Softmax(-1), Apply()
        self.mask = torch.zeros(3, 5, 4, dtype=torch.bool)
        self.fills = self.zeroes = True

    def forward(self, x):
        scores, additive = self.first(x), torch.where(self.mask, -torch.inf, 0)
        masked = scores.masked_fill(self.mask, -torch.inf) if self.fills else scores + additive
        weights = self.softmax(masked)
        return self.spot(weights.masked_fill(self.mask & self.zeroes, 0))


def mlp():
    layers = {"a": nn.Linear(4, 6), "act": nn.Tanh(), "b": nn.Linear(6, 2)}
    return nn.Sequential(collections.OrderedDict(layers))


def batch():
    return torch.randn(3, 5, 4)


def train(model, optimizer, steps, plant=None, loss_of=None):
    """`plant(step, batch)` runs before each forward pass."""
    losses = []
    for step in range(steps):
        x = batch()
        if plant:
            plant(step, x)
        output = model(x)
        loss = loss_of(step, output) if loss_of else output.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses


def train_in_float16(model, optimizer, scaler, steps):
    scales = []
    for _ in range(steps):
        with torch.autocast("cpu", torch.float16):
            loss = model(batch()).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scales.append(scaler.get_scale())
        scaler.update()
    return [*scales, scaler.get_scale()]


def at(when, target, attribute, value):
    def plant(step, x):
        if step == when:
            setattr(target, attribute, value)

    return plant


def log_of_negative(x):
    return (x - 1000).log()


def overflow(x):
    return (x + 100).exp()


def nonfinite(x):
    return torch.isnan(x) | x.isinf() | ~torch.isfinite(x)


def root_of_zero(x):
    """Finite going forward; its derivative is infinity times zero."""
    return x + (x * 0).sqrt()


class _Poison(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.nan


poison_gradient = _Poison.apply


class Fork(nn.Module):
    """One tensor goes to two modules, and through the parent's own code."""

    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(4, 4), Apply(), Apply()
        self.inline = None

    def forward(self, x):
        x = self.first(x)
        return self.left(x) + self.right(x) + (self.inline(x) if self.inline else x)


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Box:
    item: torch.Tensor


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))

    def forward(self, *, x, scale=2.0, module=None):
        y = (x * self.weight * scale).log()
        return {"y": y, "pair": Pair(y - 1, y * 3), "box": [Box(y * 5)], "nothing": None}


class UsesKeywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Keywords()

    def forward(self, x):
        out = self.inner(x=x, scale=3.0, module=("text", None))
        return out["y"] + 2 * out["pair"].low + 3 * out["pair"].high + 4 * out["box"][0].item


class Mask(nn.Module):
    def forward(self, scores, allowed):
        return scores.masked_fill(~allowed, -torch.inf)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.mask, self.weigh = nn.Linear(4, 4), Mask(), nn.Softmax(-1)

    def forward(self, x, allowed):
        return self.weigh(self.mask(self.query(x) @ x.mT, allowed)) @ x


class Biased(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, bias):
        return log_of_negative((super().forward(x) + bias).softmax(-1))


class Loop(nn.Module):
    def __init__(self, times):
        super().__init__()
        self.cell, self.times = nn.Linear(4, 4), times

    def forward(self, x):
        for _ in range(self.times):
            x = self.cell(x).tanh()
        return x


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Apply(_with_graph_break)
        self.rest = nn.ModuleList([nn.Linear(4, 4) for _ in range(3)])

    def forward(self, x):
        x = self.inner(x)
        for layer in self.rest:
            x = layer(x)
        return x


def _with_graph_break(x):
    x = x.sin()
    torch._dynamo.graph_break()
    return x.cos()


def step_function(model, optimizer):
    def step(x):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def forward_function(model):
    return lambda x: model(x) * 2


class CountingBackend:
    def __init__(self):
        self.graphs = []

    def __call__(self, graph, inputs):
        self.graphs.append(graph.code)
        return graph.forward


class Restless(nn.Module):
    """Its forward pass changes all the state that it can. Its fourth has a backward fault."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
        self.calls, self.history = 0, []
        self.generator = torch.Generator().manual_seed(5)

    def forward(self, x):
        self.calls += 1
        self.history.append(random.random() + np.random.rand())
        x = self.drop(self.norm(self.first(x.mul_(2)))) + torch.rand(4, generator=self.generator)
        return root_of_zero(x) if self.calls == 4 else x * self.history[-1]


class Cache:
    def __init__(self):
        self.keys, self.length = [], 0


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x, cache):
        cache.keys.append(x)
        cache.length += 1
        return super().forward(torch.cat(cache.keys).sum(0).log())


class DropsRows(nn.Module):
    """Fails only when dropout happens to drop a whole row."""

    def __init__(self, where):
        super().__init__()
        self.first, self.drop, self.where = nn.Linear(4, 4), nn.Dropout(0.2), where

    def forward(self, x):
        weights = self.drop(self.first(x).softmax(-1))
        total = weights.sum(-1, keepdim=True)
        if self.where == "backward":
            return weights * total.sqrt()
        return weights / total if self.where == "model" else weights


class Chain(nn.Sequential):
    """`Module.compile` passes over a `forward` that is PyTorch's own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


class Centring(nn.Module):
    """Subtracts a running mean, which it keeps in a buffer or in a plain attribute."""

    def __init__(self, buffer):
        super().__init__()
        (self.register_buffer if buffer else self.__setattr__)("centre", torch.zeros(2))

    def forward(self, x):
        centred = x - self.centre
        self.centre = 0.9 * self.centre + 0.1 * x.detach().mean(0)
        return centred


class Momentum(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key = mlp(), mlp().requires_grad_(False)
        self.history = [0] * 3000

    def forward(self, x):
        self.history.append(1)
        for query, key in zip(self.query.parameters(), self.key.parameters(), strict=True):
            key.data = key.data * 0.9 + query.data * 0.1
        return self.query(x) - self.key(x)
