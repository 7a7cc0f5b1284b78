"""A listener's status as Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._core.status import JobStatus, Status

_JOB_LABELS = ("run", "rank", "publisher")
_PER_JOB = (
    (CounterMetricFamily, "tensors_received", "Tensors received from a job.", "received"),
    (CounterMetricFamily, "tensors_dropped", "Tensors that a job dropped.", "dropped"),
    (GaugeMetricFamily, "job_connected", "1 while a job is connected.", "connected"),
    (GaugeMetricFamily, "job_step", "The step that a job last reported.", "step"),
)


def _labels(job: JobStatus) -> list[str]:
    return [str(getattr(job, label)) for label in _JOB_LABELS]


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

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
        yield GaugeMetricFamily("dbgstream_rules", "Rules in force.", len(status.rules))
        yield GaugeMetricFamily(
            "dbgstream_recording_failed",
            "1 while the recording cannot be written.",
            status.record_error is not None,
        )


def exposition(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status))
    return generate_latest(registry)
