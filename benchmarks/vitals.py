"""Vitals: what a sample costs the job, and opening a long history of a large model to draw it."""

import tempfile
import time
from pathlib import Path

import numpy as np

import dbgstream
from dbgstream._core import vitals
from dbgstream._core.events import Note
from dbgstream._core.points import POINT
from dbgstream._core.selection import Selection
from dbgstream._store import Recorder, Recording

from .harness import figure
from .recording import seconds

LAYERS = 1000
STEPS_BETWEEN_SAMPLES = 1000
STEPS_A_NOTE = 10_000
WHOLE = [vitals.LOSS, vitals.GRADIENT_NORM, vitals.LEARNING_RATE]
WHOLE += [vitals.LOSS_SCALE, vitals.STEP_SECONDS]
OF_LAYERS = [f"blocks.{n}/{measure}" for n in range(LAYERS) for measure in vitals.MEASURES]
RANDOM = np.random.default_rng(0)


def note(names, indices, every):
    points = np.empty((len(names), len(indices)), POINT)
    points["series"], points["index"] = np.arange(len(names))[:, None], indices
    points["step"] = points["wall_time"] = indices * every
    points["value"] = RANDOM.random(points.shape)
    return Note("vitals", {"names": names}, points.tobytes(), "bench", publisher="p")


def record(directory, steps):
    with Recorder(directory, durable=False) as recorder:
        for first in range(0, steps, STEPS_A_NOTE):
            dense = np.arange(first, first + STEPS_A_NOTE)
            sparse = dense[::STEPS_BETWEEN_SAMPLES] // STEPS_BETWEEN_SAMPLES
            recorder.write([note(WHOLE, dense, 1), note(OF_LAYERS, sparse, STEPS_BETWEEN_SAMPLES)])


def drawing(directory, steps):
    record(directory, steps)
    size = (directory / "index.sqlite").stat().st_size
    print(
        f"{steps:,} steps, {LAYERS:,} layers every {STEPS_BETWEEN_SAMPLES:,}: {size / 1e6:.0f} MB"
    )

    def milliseconds(title, query, at_most=None):
        times = [1e3 * seconds(lambda: query(Recording(directory))) for _ in range(5)]
        figure(f"  open, then {title}", times, "ms", at_most=at_most)

    def overview(recording):
        assert recording.vitals("loss", limit=2000).steps[-1] == steps - 1
        assert len(recording.select_vitals(Selection("*/rms", limit=200))) == LAYERS

    milliseconds("the loss, and one measure of every layer", overview, 200)
    layer = Selection("blocks.500/*", limit=500)
    milliseconds("every measure of one layer", lambda r: r.select_vitals(layer), 200)
    milliseconds("every value of the loss", lambda r: r.vitals("loss"))


def sending():
    """With no listener, so that the backlog is thinned too. All threads count."""
    sample, count = dict.fromkeys(WHOLE, 1.0), 100_000
    with tempfile.TemporaryDirectory() as empty:
        with dbgstream.connect_sync(f"unix://{empty}/none") as job:
            costs = []
            for _ in range(5):
                start = time.process_time()
                for step in range(count):
                    job.adapter.send_vitals(step, sample)
                costs.append((time.process_time() - start) / count * 1e6)
    figure("a sample of five numbers, in the job", costs, "us")


def main():
    sending()
    for steps in (100_000, 1_000_000):
        with tempfile.TemporaryDirectory() as directory:
            drawing(Path(directory), steps)


if __name__ == "__main__":
    main()
