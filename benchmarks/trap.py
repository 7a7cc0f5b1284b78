"""What the trap adds to a training step, in time and in memory, on one thread."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from contextlib import ExitStack

import torch

import dbgstream
import dbgstream.torch

from .harness import figure, interleave, ratio
from .models import Deep, Llama, Mixture, Transformer
from .training import listener_process

ROUNDS = 21
LONG_RUN = 1000
ROWS = 32768
JOBS = {
    "transformer": (Transformer, 1.04),
    "llama": (Llama, 1.08),
    "compiled": (lambda device: Transformer(device, compiled=True), 1.05),
    "mixture": (Mixture, 2),
}


def time_of(name, device, publisher):
    build, target = JOBS[name]
    job = build(device)

    def trapped(policy):
        options = {"optimizer": job.optimizer, "trap": True, "on_fault": policy}
        return lambda: dbgstream.torch.attach(job.model, publisher, **options)

    contenders = {
        "plain step, again (the noise)": (ExitStack, None),
        "trap": (trapped("continue"), target),
        "trap, on_fault=skip": (trapped("skip"), None),
        "peer: detect_anomaly": (lambda: torch.autograd.set_detect_anomaly(True), None),
    }
    timers = {label: job.timer(setting) for label, (setting, _) in contenders.items()}
    samples = interleave(
        {"plain": job.timer(ExitStack), **timers}, 5 if name == "mixture" else ROUNDS
    )
    figure(f"{name}: plain step", [1000 * seconds for seconds in samples["plain"]], "ms")
    for label, (_, most) in contenders.items():
        ratio(f"{name}: {label}", samples[label], samples["plain"], at_most=most)


def vitals_of(name, device, publisher, directory):
    """Over the first 1,000 steps, since vitals sample most densely at the start."""
    from torch.utils.tensorboard import SummaryWriter

    job = JOBS[name][0](device)

    def long_run(setting, after_step=lambda step: None):
        def measure():
            with setting():
                start = time.perf_counter()
                for step in range(LONG_RUN):
                    job.step()
                    after_step(step)
                if device != "cpu":
                    torch.cuda.synchronize()
                return time.perf_counter() - start

        return measure

    def attached(vitals):
        options = {"optimizer": job.optimizer, "trap": True, "vitals": vitals}
        return lambda: dbgstream.torch.attach(job.model, publisher, **options)

    def histograms(step):
        if step % 50 == 0:
            for key, parameter in job.model.named_parameters():
                writer.add_histogram(key, parameter, step)
                writer.add_histogram(f"{key}/grad", parameter.grad, step)

    peer = "peer: TensorBoard histograms, 1 in 50 steps"
    contenders = {
        "plain": long_run(ExitStack),
        "trap": long_run(attached(False)),
        "trap and vitals": long_run(attached(True)),
        peer: long_run(ExitStack, histograms),
    }
    with SummaryWriter(os.path.join(directory, "board")) as writer:
        samples = interleave(contenders, 3)
    for label in ("trap", "trap and vitals", peer):
        ratio(f"{name}: {label}", samples[label], samples["plain"])
    rounds = zip(samples["trap and vitals"], samples["trap"], samples["plain"], strict=True)
    added = [(both - trap) / plain for both, trap, plain in rounds]
    figure(f"{name}: vitals add, over {LONG_RUN:,} steps", added, "x", at_most=0.02)


def peak_of(kind, device, url):
    """In MiB, of three steps in a process of their own."""
    torch.set_num_threads(1)
    model, x = (
        Deep(checkpoints=kind == "checkpointed").to(device),
        torch.randn(ROWS, 32, device=device),
    )
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    if url:
        dbgstream.torch.attach(model, dbgstream.connect_sync(url), optimizer=optimizer, trap=True)
    for _ in range(3):
        with torch.set_grad_enabled(kind != "no_grad"):
            loss = model(x).square().mean()
        if kind != "no_grad":
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    if device == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return torch.cuda.max_memory_allocated() / 2**20


def memory(device, url):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that resident memory follows live tensors
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in ("plain", "checkpointed", "no_grad"):
            without, within = (pool.apply(peak_of, (kind, device, each)) for each in (None, url))
            batch = ROWS * 32 * 4 / 2**20
            figure(f"extra peak memory, {kind}", [within - without], "MiB", at_most=batch + 32)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[*JOBS, "vitals", "memory"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as directory, listener_process(directory) as url:
        with dbgstream.connect_sync(url) as publisher:
            publisher.ready()
            for name in JOBS:
                if name in options.parts:
                    time_of(name, options.device, publisher)
            for name in ("transformer", "llama") if "vitals" in options.parts else ():
                with tempfile.TemporaryDirectory() as scratch:
                    vitals_of(name, options.device, publisher, scratch)
        if "memory" in options.parts:
            memory(options.device, url)


if __name__ == "__main__":
    main()
