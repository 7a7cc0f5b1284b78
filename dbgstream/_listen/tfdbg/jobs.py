"""The jobs that tfdbg's calls belong to, and what is kept of each between its calls."""

import uuid
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

from ..._core.events import Name, Note, TensorEvent
from ..._core.rules import Gate, RuleSet
from ..._store.recording import Recording
from ..._wire.grpc.stream import Stream
from ..._wire.tfdbg.metadata import text_field, whole_number
from ..._wire.tfdbg.service import Key
from ..._wire.workers import Workers
from ..hub import Hub
from ..intake import Lane
from ..jobs import Job
from .gates import JobGates


class JobState:
    def __init__(self) -> None:
        self.keys = JobGates()
        self.seq = 0
        self.rules: RuleSet | None = None
        self.gates: dict[Key, Gate] = {}
        self.declared: dict[Key, Name] = {}  # in graphs, until their first tensor
        self.described: set[Key] = set()
        self.has_graph = self.has_recalled = self.runs_overlap = False


class TfdbgJobs:
    def __init__(self, hub: Hub, workers: Workers, recording: Recording | None) -> None:
        self.hub, self.workers, self.recording = hub, workers, recording
        self._states: WeakKeyDictionary[Job, JobState] = WeakKeyDictionary()

    def meet(self, stream: Stream, metadata: dict[str, object]) -> tuple[Job, JobState]:
        """TensorFlow does not say who it is: all its processes on a host and path are one job."""
        text = partial(text_field, metadata)
        run = text("run") or text("grpc_path") or "tensorflow"
        rank = whole_number(metadata, "rank", 0, 31)
        job = Job(f"tfdbg-{uuid.uuid4().hex}", run, rank, stream.peer_host, 0, "tfdbg", seq=0)
        job = self.hub.jobs.meet((run, rank, text("publisher") or stream.peer_host), job)
        return job, self._states.setdefault(job, JobState())

    def submit(
        self, lane: Lane, state: JobState, names: list[Name], items: list[TensorEvent | Note]
    ) -> None:
        job = lane.job
        for index, item in enumerate(items):
            state.seq += 1
            if isinstance(item, Note):
                origin = {"run": job.run, "rank": job.rank, "publisher": job.publisher}
                items[index] = replace(item, seq=state.seq, **origin)  # type: ignore[arg-type]
            else:
                item.run, item.rank, item.publisher = job.run, job.rank, job.publisher
                item.seq = state.seq
        self.hub.intake.submit(lane, [replace(n, run=job.run, rank=job.rank) for n in names], items)
