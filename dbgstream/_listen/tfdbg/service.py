"""The methods of tfdbg's service."""

import logging
import time
from functools import partial

from ..._core import limits
from ..._core.errors import LimitExceeded
from ..._core.events import Note
from ..._core.notes import NoteKind
from ..._store.recording import Recording
from ..._wire import proto
from ..._wire.grpc.server import Handler
from ..._wire.grpc.stream import Stream
from ..._wire.tfdbg.service import SERVICE
from ..._wire.workers import Workers
from ..hub import Hub
from ..intake import Lane
from .event_stream import EventStream
from .jobs import TfdbgJobs

log = logging.getLogger("dbgstream")


def tfdbg_handlers(hub: Hub, workers: Workers, recording: Recording | None) -> dict[str, Handler]:
    jobs = TfdbgJobs(hub, workers, recording)
    return {
        SERVICE + "SendEvents": lambda stream: EventStream(jobs, stream).serve(),
        SERVICE + "SendTracebacks": partial(_keep_as_note, jobs, NoteKind.TRACEBACK),
        SERVICE + "SendSourceFiles": partial(_keep_as_note, jobs, NoteKind.SOURCES),
    }


async def _keep_as_note(jobs: TfdbgJobs, kind: str, stream: Stream) -> None:
    job, state = jobs.meet(stream, {})
    try:
        message = await stream.receive_one()
        layout = {1 if kind == NoteKind.SOURCES else 4: proto.MANY}
        await jobs.workers.run(proto.read, memoryview(message), layout, kind, limits.NAMES)
    except LimitExceeded as error:
        job.notice(f"its {kind} were not kept: {error}")
        log.warning("dbgstream: TensorFlow's %s were not kept: %s", kind, error)
    else:
        lane = Lane(job, resends=False)
        note = Note(kind, blob=bytes(message), step=job.step, wall_time=time.time())
        jobs.submit(lane, state, [], [note])
        await lane.settle()
    await stream.send()
