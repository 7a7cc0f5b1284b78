"""What has come of the non-finite values of earlier passes, and so which of them are harmless."""

import math
from enum import Enum, auto

from . import _blame
from ._sites import GRAD
from ._tape import GRADIENT, OUTPUT, PARAMETER_GRADIENT, Probe, Tape


class Fate(Enum):
    """Of the NaNs in a pass."""

    NONE = auto()
    HARMFUL = auto()
    HARMLESS = auto()  # they reached no output, loss, gradient, weight or buffer
    UNTRIED = auto()  # the same, but the scaler's overflow hides what they do to the gradients
    OPEN = auto()  # their backward pass may be yet to come, as a generator's is


class Fates:
    def __init__(self) -> None:
        # The names of tensors that have held infinities, or NaN, and done no harm.
        self.habitual: set[str] = set()
        self.contained: set[str] = set()
        self.is_harmed = False  # in this step
        # The same names, if this step, or for NaN this pass, ends well.
        self._infinite: set[str] = set()
        self._nan: set[str] = set()
        self._examined: set[str] = set()
        self._spoils_gradients = self._has_overflowed = self._is_open = False

    def sift(self, unusual: list[Probe], tape: Tape, *, is_scaled: bool) -> list[Probe]:
        """Takes note of the probes, and returns those that are not known to be harmless."""
        results = tape.results()
        inner = {p for p in unusual if p.role in (OUTPUT, GRADIENT) and p not in results}
        nans = [probe for probe in inner if math.isnan(probe.norm)]
        self._nan.update(probe.name for probe in nans)
        roles = {p.role for p in unusual if p not in inner and p.name not in self.habitual}
        self.is_harmed |= bool(roles - {PARAMETER_GRADIENT})
        self._spoils_gradients |= PARAMETER_GRADIENT in roles
        self._has_overflowed |= is_scaled and any(map(_is_overflown_gradient, unusual))
        if kept := {probe.name for probe in nans if _is_kept_by_its_module(probe)}:
            self.contained -= kept
            self.is_harmed = True
        return [p for p in unusual if p not in inner or p.name not in self.contained]

    def note_infinities(self, probes: list[Probe]) -> None:
        for probe in probes:
            if probe.name not in self._examined:  # once, for it makes the host wait
                self._examined.add(probe.name)
                if _blame.has_infinity(probe):  # else only its norm has overflowed
                    self._infinite.add(probe.name)

    def end_pass(self, tape: Tape, *, ends_step: bool) -> Fate:
        if self._has_overflowed:  # the scaler throws these gradients away, whatever is in them
            self._nan = {name for name in self._nan if not name.endswith(GRAD)}
        elif self._spoils_gradients:
            self.is_harmed = True
        roots = [root for root in tape.roots if not root.recomputed] if self._nan else []
        # A call that has raised, or returned only integers, shows nothing to be healthy.
        if any(not root.outputs or any(map(_blame.has_nan, root.outputs)) for root in roots):
            self.is_harmed = True
        if self.is_harmed or not self._nan:
            self._nan = set()
            return Fate.HARMFUL if self.is_harmed else Fate.NONE
        self._is_open |= tape.awaits_gradients(self._nan - self.contained)
        if self._is_open and not ends_step:
            return Fate.OPEN
        self.contained |= self._nan
        self._nan = set()
        return Fate.UNTRIED if self._spoils_gradients else Fate.HARMLESS

    def end_step(self, had_fault: bool) -> None:
        if not had_fault:
            self.habitual |= self._infinite
        self._infinite = set()
        self.is_harmed = self._spoils_gradients = self._has_overflowed = self._is_open = False


def _is_overflown_gradient(probe: Probe) -> bool:
    if probe.role not in (GRADIENT, PARAMETER_GRADIENT):
        return False
    return math.isinf(probe.norm) or (probe.intact and _blame.has_infinity(probe))


def _is_kept_by_its_module(probe: Probe) -> bool:
    """A norm in training adds what it sees to its running statistics."""
    module = probe.call.site.module() if probe.call and probe.role == OUTPUT else None
    mean = getattr(module, "running_mean", None) if getattr(module, "training", False) else None
    return mean is not None and _blame.holds_nan(mean)
