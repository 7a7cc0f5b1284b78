"""Questions to and from their message, and answers to and from the items of a stream."""

from dataclasses import asdict, replace
from typing import Any, cast

import numpy as np

from .._core import arrays
from .._core.dtypes import Array
from .._core.errors import ProtocolError
from .._core.events import Note, RequestInfo, TensorEvent
from .._core.vitals import Vitals
from .._query.health import HealthMap
from .._query.history import History
from .._query.neighbours import Neighbour, Neighbourhood
from .._query.occurrences import Found
from .._query.questions import (
    AskEvent,
    AskHealthMap,
    AskHistory,
    AskMainVitals,
    AskNeighbours,
    AskProblems,
    AskRequests,
    AskVitals,
    Question,
)
from .._query.requests import RequestPage
from .._wire.messages import v1
from .._wire.native.calls import convert
from .control_messages import query_message, read_query

Answer = Found | History | HealthMap | Neighbourhood | RequestPage | list[Vitals] | list[str]

METHODS: dict[type[Question[Any]], str] = {
    AskEvent: "Find",
    AskHistory: "History",
    AskHealthMap: "HealthMap",
    AskNeighbours: "Neighbours",
    AskVitals: "Vitals",
    AskMainVitals: "MainVitals",
    AskProblems: "Problems",
    AskRequests: "Requests",
}
_VITALS_COLUMNS = ("steps", "values", "wall_times", "skipped")


def question_message(question: Question[Any]) -> v1.Question:
    return convert(question, v1.Question, query=query_message(question.selection))


def read_question(message: v1.Question, kind: type[Question[Any]]) -> Question[Any]:
    return convert(message, kind, selection=read_query(message.query or v1.Query()))


def answer_items(answer: Answer) -> list[Note | TensorEvent]:
    """A note of the plain fields, then the events, or the arrays under their fields' names."""
    events: list[TensorEvent]
    data: dict[str, Any]
    match answer:
        case Found():
            data = {"occurrence": answer.occurrence, "occurrences": answer.occurrences}
            events = [answer.event]
        case History():
            data, events = {}, _tensors(vars(answer))
        case HealthMap():
            fields = dict(vars(answer))
            data = {key: fields.pop(key) for key in ("first_step", "width")}
            # So many names would not fit a note.
            names = [name.encode() for name in answer.names]
            events = _tensors(fields | {"names": arrays.strings(names, (len(names),))})
        case Neighbourhood():
            nodes = [vars(node) | {"event": node.event is not None} for node in answer.nodes]
            data = vars(answer) | {"nodes": nodes}
            events = [node.event for node in answer.nodes if node.event]
        case RequestPage():
            data, events = asdict(answer), []
        case [Vitals(), *_]:
            data, events = {}, _tensors(_vitals_fields(cast(list[Vitals], answer)))
        case _:
            data, events = {"items": answer}, []
    return [Note("answer", data), *events]


def _vitals_fields(found: list[Vitals]) -> dict[str, Array]:
    """All the series end to end, with the size of each."""
    fields = {key: np.concatenate([getattr(s, key) for s in found]) for key in _VITALS_COLUMNS}
    for key in ("name", "run"):
        fields[key] = arrays.strings([getattr(s, key).encode() for s in found], (len(found),))
    fields["rank"] = np.array([series.rank for series in found])
    fields["size"] = np.array([len(series) for series in found])
    return fields


def _read_vitals(fields: dict[str, Array]) -> list[Vitals]:
    ends = np.cumsum(fields["size"])[:-1]
    columns = [np.split(fields[key].copy(), ends) for key in _VITALS_COLUMNS]
    rows = zip(fields["name"], fields["run"], fields["rank"].tolist(), *columns, strict=True)
    return [Vitals(name.decode(), run.decode(), *rest) for name, run, *rest in rows]


def _tensors(fields: dict[str, Array]) -> list[TensorEvent]:
    normalized = {name: arrays.normalize(array) for name, array in fields.items()}
    return [
        TensorEvent(name, dtype=dtype, shape=value.shape, value=value)
        for name, (dtype, value) in normalized.items()
    ]


def read_answer(question: Question[Any], items: list[Any]) -> Answer:
    try:
        note, *events = items
        fields = {event.name: event.value for event in events}
        match question:
            case AskEvent():
                return Found(*events, **note.data)
            case AskHistory():
                return History(**fields)
            case AskHealthMap():
                names = [name.decode() for name in fields.pop("names")]
                return HealthMap(names, **note.data, **fields)
            case AskVitals():
                return _read_vitals(fields) if fields else []
            case AskRequests():
                requests = [RequestInfo(**info) for info in note.data["requests"]]
                return RequestPage(requests, note.data["next_before"])
            case AskProblems():
                return [str(problem) for problem in note.data["items"]]
        nodes = (Neighbour(**node) for node in note.data["nodes"])
        whole = [
            replace(node, inputs=tuple(node.inputs), event=events.pop(0) if node.event else None)
            for node in nodes
        ]
        return Neighbourhood(note.data["step"], tuple(whole), note.data["left_out"])
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise ProtocolError(f"the listener's answer cannot be read: {error!r}") from None
