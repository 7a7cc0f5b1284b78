"""What has come of the non-finite values of earlier steps, and so which of them are harmless."""

import math

from . import _blame
from ._tape import GRADIENT, OUTPUT, Probe, Tape


class Fates:
    def __init__(self) -> None:
        # The names of tensors that have held infinities, or NaN, and done no harm.
        self.habitual: set[str] = set()
        self.contained: set[str] = set()
        # The same, if this step ends well.
        self._infinite: set[str] = set()
        self._nan: set[str] = set()
        self._examined: set[str] = set()
        self._is_harmed = False

    def sift(self, unusual: list[Probe], tape: Tape) -> list[Probe]:
        """Takes note of the probes, and returns those that are not known to be harmless."""
        results = tape.results()
        inner = {p for p in unusual if p.role in (OUTPUT, GRADIENT) and p not in results}
        self._nan.update(probe.name for probe in inner if math.isnan(probe.norm))
        self._is_harmed |= any(p not in inner and p.name not in self.habitual for p in unusual)
        return [p for p in unusual if p not in inner or p.name not in self.contained]

    def note_infinities(self, probes: list[Probe]) -> None:
        for probe in probes:
            if probe.name not in self._examined:  # once, for it makes the host wait
                self._examined.add(probe.name)
                if _blame.has_infinity(probe):  # else only its norm has overflowed
                    self._infinite.add(probe.name)

    def note_harm(self) -> None:
        self._is_harmed = True

    def end_pass(self, tape: Tape) -> None:
        # A call that has raised, or returned only integers, shows nothing to be healthy.
        outputs = (root.outputs for root in tape.roots if not root.recomputed)
        if self._nan and any(not own or any(map(_blame.has_nan, own)) for own in outputs):
            self.note_harm()

    def end_step(self, had_fault: bool) -> bool:
        """True if the fault was a NaN that reached no output, loss, gradient or weight."""
        is_contained = bool(self._nan) and not self._is_harmed
        if is_contained:
            self.contained |= self._nan
        if is_contained or not had_fault:
            self.habitual |= self._infinite
        self._infinite, self._nan, self._is_harmed = set(), set(), False
        return had_fault and is_contained
