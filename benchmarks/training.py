"""What watches and their peers add to a training step of a small transformer, on one thread."""

import tempfile
from contextlib import ExitStack, contextmanager

import torch
from anyio.from_thread import start_blocking_portal
from torch.utils.tensorboard import SummaryWriter
from transformers.debug_utils import DebugUnderflowOverflow

import dbgstream
import dbgstream.torch

from .harness import figure, interleave, listener_process, ratio
from .models import WARM_UP, Transformer

ROUNDS = 11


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


def time_compiled(publisher):
    """Each job has a function of its own, or the two would share their compiled code."""
    plain, points = Transformer(), Transformer()
    plain.run = torch.compile(lambda tokens: plain.model(tokens), fullgraph=True)
    points.run = torch.compile(lambda tokens: points.model(tokens), fullgraph=True)

    def attached():
        options = {"optimizer": points.optimizer, "compiled_watches": True}
        return dbgstream.torch.attach(points.model, publisher, **options)

    return interleave({"plain": plain.timer(ExitStack), "points": points.timer(attached)}, ROUNDS)


def main():
    torch.set_num_threads(1)
    job = Transformer()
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

        def attached(publisher):
            publisher.ready()
            return lambda: dbgstream.torch.attach(job.model, publisher, optimizer=job.optimizer)

        contenders = {
            "plain step, again (the noise)": (ExitStack, None),
            "attached, gates closed": (attached(closed), 1.02),
            "statistics of every output, every step": (attached(watched), 1.4),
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
        compiled = time_compiled(closed)
        watched.flush()
        counters = watched.counters()
        assert (counters.sent, counters.dropped) == (
            len(outputs) * (WARM_UP + job.steps) * (ROUNDS + 1),
            0,
        )

    figure("plain training step", [1000 * seconds for seconds in samples["plain"]], "ms")
    for label, (_, target) in contenders.items():
        ratio(label, samples[label], samples["plain"], at_most=target)
    label = "compiled with watch points, gates closed"
    ratio(label, compiled["points"], compiled["plain"], at_most=1.03)


if __name__ == "__main__":
    main()
