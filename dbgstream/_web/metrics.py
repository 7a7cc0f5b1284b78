"""A listener's status as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._core.status import JobStatus, Status
from .._listen.jobs import Job

_JOB_LABELS = ("run", "rank", "publisher")
_PER_JOB = (
    (CounterMetricFamily, "tensors_received", "Tensors received from a job.", "received"),
    (CounterMetricFamily, "tensors_dropped", "Tensors that a job dropped.", "dropped"),
    (GaugeMetricFamily, "job_connected", "1 while a job is connected.", "connected"),
    (GaugeMetricFamily, "job_step", "The step that a job last reported.", "step"),
)


def _labels(job: JobStatus | Job) -> list[str]:
    return [str(getattr(job, label)) for label in _JOB_LABELS]


class _Snapshot(Collector):
    def __init__(self, status: Status, jobs: Sequence[Job]) -> None:
        self._status, self._jobs = status, jobs

    def collect(self) -> Iterator[Metric]:
        status = self._status
        for family, name, meaning, field in _PER_JOB:
            metric = family(f"dbgstream_{name}", meaning, labels=_JOB_LABELS)
            for job in status.jobs:
                metric.add_metric(_labels(job), getattr(job, field))
            yield metric
        pauses = Counter(pause.publisher for pause in status.pauses)
        held = GaugeMetricFamily("dbgstream_job_pauses", "A job's open pauses.", labels=_JOB_LABELS)
        for job in status.jobs:
            held.add_metric(_labels(job), pauses[job.publisher])
        yield held
        yield from self._health()
        yield GaugeMetricFamily("dbgstream_rules", "Rules in force.", len(status.rules))
        yield GaugeMetricFamily(
            "dbgstream_recording_failed",
            "1 while the recording cannot be written.",
            status.record_error is not None,
        )

    def _health(self) -> Iterator[Metric]:
        loss = GaugeMetricFamily(
            "dbgstream_loss", "A job's latest loss.", labels=[*_JOB_LABELS, "name"]
        )
        symptom = GaugeMetricFamily(
            "dbgstream_symptom",
            "1 for each symptom that a job has reported, with the first names concerned.",
            labels=[*_JOB_LABELS, "kind", "names"],
        )
        for job in self._jobs:
            for name, value in job.losses.items():
                loss.add_metric([*_labels(job), name], value)
            for kind, names in sorted(job.symptoms):
                symptom.add_metric([*_labels(job), kind, ",".join(names)], 1)
        yield from (loss, symptom)


def exposition(status: Status, jobs: Sequence[Job]) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status, jobs))
    return generate_latest(registry)
