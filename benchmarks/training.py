"""What dbgstream and its peers add to a training step of a small transformer, on one thread."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager

import torch
from anyio.from_thread import start_blocking_portal
from torch import nn
from torch.utils.tensorboard import SummaryWriter
from transformers.debug_utils import DebugUnderflowOverflow

import dbgstream
import dbgstream.torch

from .harness import figure, interleave, ratio

WIDTH, HEADS, VOCABULARY, BATCH = 128, 4, 256, (8, 64)
# Attaching declares names and grows the heap, which takes a few steps to settle.
WARM_UP, STEPS, ROUNDS = 3, 6, 11


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class Job:
    def __init__(self):
        torch.manual_seed(0)
        layers = [nn.Embedding(VOCABULARY, WIDTH), Block(), Block(), nn.LayerNorm(WIDTH)]
        self.model = nn.Sequential(*layers, nn.Linear(WIDTH, VOCABULARY))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5)
        self.tokens, self.targets = torch.randint(VOCABULARY, (2, *BATCH))

    def step(self):
        loss = nn.functional.cross_entropy(
            self.model(self.tokens).flatten(0, 1), self.targets.ravel()
        )
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()

    def timer(self, setting):
        """Each contender has the process to itself: nothing of another stays installed."""

        def measure():
            with setting():
                for _ in range(WARM_UP):
                    self.step()
                start = time.perf_counter()
                for _ in range(STEPS):
                    self.step()
                return (time.perf_counter() - start) / STEPS

        return measure


@contextmanager
def listener_process(home):
    command = [sys.executable, "-c", "from dbgstream._cli import main; main()", "serve"]
    command += ["--port", "0", "--no-web", "--log-level", "error"]
    environment = os.environ | {"DBGSTREAM_HOME": home}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            process.stdout.readline()
            yield f"unix://{home}/listener.sock"
        finally:
            process.terminate()


@contextmanager
def underflow_overflow(model):
    DebugUnderflowOverflow(model)
    yield
    for module in model.modules():
        module._forward_hooks.clear()


@contextmanager
def histograms(model, directory):
    with SummaryWriter(directory) as writer, ExitStack() as hooks:
        for name, module in model.named_modules():

            def write(module, args, output, tag=name or "output"):
                writer.add_histogram(tag, output)

            hooks.enter_context(module.register_forward_hook(write))
        yield


def main():
    torch.set_num_threads(1)
    job = Job()
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        url = stack.enter_context(listener_process(directory))
        portal = stack.enter_context(start_blocking_portal())
        client = stack.enter_context(portal.wrap_async_context_manager(dbgstream.Client(url)))
        outputs = [name or "output" for name, _ in job.model.named_modules()]
        for name in outputs:
            portal.call(lambda name=name: client.watch(name, run="watched"))
        closed, watched = (
            stack.enter_context(dbgstream.connect_sync([url], run=run))
            for run in ("closed", "watched")
        )

        def attached(publisher, trap=False):
            publisher.ready()
            options = {"optimizer": job.optimizer, "trap": trap}
            return lambda: dbgstream.torch.attach(job.model, publisher, **options)

        contenders = {
            "plain step, again (the noise)": (ExitStack, None),
            "attached, gates closed": (attached(closed), 1.02),
            "trap on": (attached(closed, trap=True), 1.10),
            "statistics of every output, every step": (attached(watched), 1.4),
            "peer: torch.autograd.detect_anomaly": (
                lambda: torch.autograd.set_detect_anomaly(True),
                None,
            ),
            "peer: transformers' DebugUnderflowOverflow": (
                lambda: underflow_overflow(job.model),
                None,
            ),
            "peer: TensorBoard histograms of every output": (
                lambda: histograms(job.model, f"{directory}/histograms"),
                None,
            ),
        }
        timers = {label: job.timer(setting) for label, (setting, _) in contenders.items()}
        samples = interleave({"plain": job.timer(ExitStack), **timers}, ROUNDS)
        watched.flush()
        counters = watched.counters()
        assert (counters.sent, counters.dropped) == (
            len(outputs) * (WARM_UP + STEPS) * (ROUNDS + 1),
            0,
        )

    figure("plain training step", [1000 * seconds for seconds in samples["plain"]], "ms")
    for label, (_, target) in contenders.items():
        ratio(label, samples[label], samples["plain"], at_most=target)


if __name__ == "__main__":
    main()
