"""What every export format works from: the chosen events, and the count of what became of them."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from .._core.events import TensorEvent
from .._core.selection import Selection
from .._core.source import Source


@dataclass
class ExportJob:
    source: Source
    selection: Selection
    progress: Callable[[int], None] | None
    done: int = 0
    left_out: Counter[str] = field(default_factory=Counter)

    @property
    def written(self) -> int:
        return self.done - self.left_out.total()

    def events(self, values: bool) -> Iterator[TensorEvent]:
        for event in self.source.select(replace(self.selection, values=values)):
            yield event
            self.done += 1
            if self.progress:
                self.progress(self.done)

    def varying(self, *labels: str) -> set[str]:
        """Those of these attributes in which the events differ. It takes a pass over the index."""
        first, alike = None, set(labels)
        for event in self.source.select(replace(self.selection, values=False)):
            first = first or event
            alike = {label for label in alike if getattr(event, label) == getattr(first, label)}
        return set(labels) - alike

    def leave_out_valueless(self, event: TensorEvent) -> None:
        self.left_out[f"no value ({(event.missing or '').partition(':')[0]})"] += 1
