"""What the trap adds to a training step, in time and in memory, on one thread."""

import argparse
import multiprocessing
import os
import resource
import tempfile
from contextlib import ExitStack

import torch

import dbgstream
import dbgstream.torch

from .harness import figure, listener_process, ratio
from .models import WARM_UP, ClippedTransformer, Deep, Llama, Mixture, Transformer, now

ROWS = 32768
STRETCHES, TURN = 10, 5
# How to build each job, its steps, and the trap's target.
JOBS = {
    "transformer": (Transformer, 1000, 1.04),
    "llama": (Llama, 1000, 1.08),
    "compiled": (lambda device: Transformer(device, compiled=True), 300, 1.05),
    "clipped": (ClippedTransformer, 300, None),
    "mixture": (Mixture, 200, 2),
}
ATTACHED = {
    "trap": {"trap": True},
    "trap and vitals": {"trap": True, "vitals": True},
    "trap, on_fault=skip": {"on_fault": "skip"},
}
ANOMALY, HISTOGRAMS = "peer: detect_anomaly", "peer: TensorBoard histograms, 1 step in 50"


def contend(name, label, device, url, pipe):
    """Takes `TURN` steps whenever it is asked to, and answers with their time."""
    torch.set_num_threads(1)
    job = JOBS[name][0](device)
    for _ in range(WARM_UP):
        job.step()
    if label in ATTACHED:
        publisher = dbgstream.connect_sync(url)
        dbgstream.torch.attach(job.model, publisher, optimizer=job.optimizer, **ATTACHED[label])
        for _ in range(WARM_UP if name == "mixture" else 0):  # it lists 24,000 names at first
            job.step()
    torch.autograd.set_detect_anomaly(label == ANOMALY)
    with ExitStack() as stack:
        if label == HISTOGRAMS:
            from torch.utils.tensorboard import SummaryWriter

            directory = stack.enter_context(tempfile.TemporaryDirectory())
            writer = stack.enter_context(SummaryWriter(directory))
        pipe.send(None)
        for turn in iter(pipe.recv, None):
            start = now()
            for _ in range(TURN):
                job.step()
            elapsed, start = now() - start, now()
            for key, parameter in job.model.named_parameters() if label == HISTOGRAMS else ():
                writer.add_histogram(key, parameter, turn)
                writer.add_histogram(f"{key}/grad", parameter.grad, turn)
            pipe.send(elapsed + (now() - start) * TURN / 50)


def time_of(name, device, url):
    """Each contender is a process, so that nothing of ours is installed in the plain one.

    They take turns of a few steps, which evens out the machine's moods. The peers take fewer.
    """
    _, steps, target = JOBS[name]
    regulars, guests = ["plain", "trap"], [ANOMALY]
    if steps == 1000:  # vitals sample most densely at the start, so all of these count
        regulars.append("trap and vitals")
        guests += ["trap, on_fault=skip", HISTOGRAMS]
    # Otherwise each process finds its own thresholds, and some fault in fresh pages on every step.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
    context, pipes, workers = multiprocessing.get_context("spawn"), {}, []
    for label in regulars + guests:
        pipes[label], theirs = context.Pipe()
        workers.append(context.Process(target=contend, args=(name, label, device, url, theirs)))
        workers[-1].start()
        theirs.close()
    for pipe in pipes.values():
        pipe.recv()
    times = {label: {} for label in pipes}
    for turn in range(steps // TURN):
        labels = regulars + guests * (not turn % (steps // TURN // STRETCHES))
        for label in labels[:: -1 if turn % 2 else 1]:
            pipes[label].send(turn)
            times[label][turn] = pipes[label].recv()
    for pipe, worker in zip(pipes.values(), workers, strict=True):
        pipe.send(None)
        worker.join()

    def stretches(label):
        turns = list(times[label].values())
        size = len(turns) // STRETCHES
        return [sum(turns[at : at + size]) for at in range(0, len(turns), size)]

    plain = stretches("plain")
    figure(f"{name}: plain step", [1000 * each * STRETCHES / steps for each in plain], "ms")
    for label in regulars[1:]:
        most = target if label == "trap" else None
        ratio(f"{name}: {label}", stretches(label), plain, at_most=most)
    for label in guests:
        ratio(f"{name}: {label}", times[label].values(), map(times["plain"].get, times[label]))
    if "trap and vitals" in regulars:
        added = (sum(stretches("trap and vitals")) - sum(stretches("trap"))) / sum(plain)
        figure(f"{name}: vitals add, over all {steps:,} steps", [added], "x", at_most=0.02)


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
    # So that resident memory follows live tensors.
    os.environ |= {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "131072"}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for kind in ("plain", "checkpointed", "no_grad"):
            without, within = (pool.apply(peak_of, (kind, device, each)) for each in (None, url))
            batch = ROWS * 32 * 4 / 2**20
            figure(f"extra peak memory, {kind}", [within - without], "MiB", at_most=batch + 32)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=[*JOBS, "memory"])
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, listener_process(directory) as url:
        for name in JOBS:
            if name in options.parts:
                time_of(name, options.device, url)
        if "memory" in options.parts:
            memory(options.device, url)


if __name__ == "__main__":
    main()
