"""What has come of the non-finite values of earlier passes, and so which of them are harmless."""

import math

from . import _blame
from ._sites import GRAD
from ._tape import GRADIENT, OUTPUT, PARAMETER_GRADIENT, Probe, Tape


class Fates:
    def __init__(self) -> None:
        # The names of tensors that have held infinities, or NaN, and done no harm.
        self.habitual: set[str] = set()
        self.contained: set[str] = set()
        # The same, if this step, or for NaN this pass, ends well.
        self._infinite: set[str] = set()
        self._nan: set[str] = set()
        self._examined: set[str] = set()
        self._is_harmed = self._spoils_gradients = self._has_overflowed = False

    def sift(
        self, unusual: list[Probe], tape: Tape, *, is_scaled: bool, trusts: bool
    ) -> list[Probe]:
        """Takes note of the probes, and returns those that are not known to be harmless.

        With `trusts`, a NaN counts as harmless for as long as it has done no harm.
        """
        results = tape.results()
        inner = {p for p in unusual if p.role in (OUTPUT, GRADIENT) and p not in results}
        self._nan.update(probe.name for probe in inner if math.isnan(probe.norm))
        roles = {p.role for p in unusual if p not in inner and p.name not in self.habitual}
        self._is_harmed |= bool(roles - {PARAMETER_GRADIENT})
        self._spoils_gradients |= PARAMETER_GRADIENT in roles
        self._has_overflowed |= is_scaled and any(map(_is_overflown_gradient, unusual))
        excused = self.contained
        if trusts and not self._is_harmed:
            excused = excused | {name for name in self._nan if not name.endswith(GRAD)}
        return [p for p in unusual if p not in inner or p.name not in excused]

    def note_infinities(self, probes: list[Probe]) -> None:
        for probe in probes:
            if probe.name not in self._examined:  # once, for it makes the host wait
                self._examined.add(probe.name)
                if _blame.has_infinity(probe):  # else only its norm has overflowed
                    self._infinite.add(probe.name)

    def note_harm(self) -> None:
        self._is_harmed = True

    def end_pass(self, tape: Tape) -> bool:
        """True if it had a NaN that reached no output, loss, gradient, weight or buffer."""
        names, self._nan = self._nan, set()
        if self._has_overflowed:  # the scaler throws these gradients away, whatever is in them
            names = {name for name in names if not name.endswith(GRAD)}
        elif self._spoils_gradients:
            self.note_harm()
        if not names or self._is_harmed:
            return False
        # A call that has raised, or returned only integers, shows nothing to be healthy.
        outputs = (root.outputs for root in tape.roots if not root.recomputed)
        is_in_doubt = any(not own or any(map(_blame.has_nan, own)) for own in outputs)
        if is_in_doubt or _spoils_buffers(names - self.contained, tape):
            self.note_harm()
            return False
        self.contained |= names
        return True

    def end_step(self, had_fault: bool) -> None:
        if not had_fault:
            self.habitual |= self._infinite
        self._infinite = set()
        self._is_harmed = self._spoils_gradients = self._has_overflowed = False


def _is_overflown_gradient(probe: Probe) -> bool:
    if probe.role not in (GRADIENT, PARAMETER_GRADIENT):
        return False
    return math.isinf(probe.norm) or (probe.intact and _blame.has_infinity(probe))


def _spoils_buffers(names: set[str], tape: Tape) -> bool:
    """As a NaN does that passes through a batch norm."""
    modules = {p.call.site.module() for p in tape.probes if p.call and p.name in names}
    buffers = (buffer for module in modules if module is not None for buffer in module.buffers())
    return any(_blame.holds_nan(buffer) for buffer in buffers)
