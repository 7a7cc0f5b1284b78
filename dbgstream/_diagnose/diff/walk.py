"""Compares two sides step by step, up to the step where they part.

They agree only if every selected tensor of either side was compared with its partner by value.
Whatever is passed over is counted, and makes the verdict `unverified`.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import chain

from ..._core.contents import COUNTING_OPS, holds_no_numbers
from ..._core.errors import NotFound
from ..._core.events import TensorEvent
from ..._core.patterns import close_names, matcher
from ..._core.refs import TensorRef, label
from ..._core.wording import counted
from .distance import distance, root_mean_square
from .judge import Judge
from .pairing import pair
from .reading import Pairs, Reader
from .result import Diff, Layer, Omission, Verdict


class _Walk:
    """Tensors outside the `selection` only show the judge how much has been rounded."""

    def __init__(
        self,
        sides: tuple[Reader, Reader],
        selection: Reader,
        tolerance: float | None,
        renames: Mapping[str, str],
    ) -> None:
        (self._a, self._b), self._selection = sides, selection
        self.pairing = pair(self._a.catalog, self._b.catalog, renames)
        self._pairs = Pairs(*sides, self.pairing)
        self._judge = Judge(self._a.catalog.declared, tolerance)
        self.layers: dict[TensorRef, Layer] = {}
        self.first: Layer | None = None
        self.first_difference: Layer | None = None
        self.first_outside: Layer | None = None
        self.steps = self.compared = self.by_stats = self.unreadable = self.empty = 0
        self.unmatched: Counter[TensorRef] = Counter()

    def run(self, offset: int) -> bool:
        """False if it gave up, since nothing outside the selection can change the verdict."""
        for step in _shared_steps(self._a, self._b, offset) if self.pairing.partners else ():
            self._step(step, step + offset)
            if self.first:
                break
            if self._judge.parted_without_rounding:
                return False
        return True

    def _step(self, ours: int, theirs: int) -> None:
        compared = self.compared
        layers: dict[TensorRef, Layer] = {}
        sizes = {
            TensorRef.of(e): root_mean_square(e.stats) for e in self._a.events(ours, values=False)
        }
        self._judge.begin_step(sizes)
        selection = self._selection.catalog.seen if ours in self._selection.steps else {}
        for in_a, in_b in self._pairs.at(ours, theirs):
            left, right = in_a.event, in_b.event
            apart, selected = distance(left, right), TensorRef.of(left) in selection
            if apart is None:
                if selected and holds_no_numbers(left) and holds_no_numbers(right):
                    self.empty += 1
                elif selected:
                    self.unreadable += 1
                continue
            layer = self._judge.layer(in_a, in_b, apart)
            if not selected:
                if layer.parted and not self.first:
                    self.first_outside = self.first_outside or layer
                continue
            self.compared += 1
            self.by_stats += layer.basis == "stats" or self._is_only_counted(left)
            if layer.error:
                self.first_difference = self.first_difference or layer
            if layer.parted:
                self.first = self.first or layer
            _keep_worst(layers, TensorRef.of(left), layer)
        for key, count in self._pairs.unmatched.items():
            if key in selection:
                self.unmatched[key] += count
        self.steps += self.compared > compared
        if self.first:
            self.layers = layers
        else:
            for key, layer in layers.items():
                _keep_worst(self.layers, key, layer)

    def _is_only_counted(self, event: TensorEvent) -> bool:
        """Whether this is a debug op's summary of a tensor that is not itself compared."""
        itself = TensorRef(event.name, event.slot)
        return event.op in COUNTING_OPS and itself not in self.pairing.partners


def _shared_steps(a: Reader, b: Reader, offset: int) -> list[int]:
    return sorted(step for step in a.steps if step + offset in b.steps)


def _keep_worst(layers: dict[TensorRef, Layer], key: TensorRef, layer: Layer) -> None:
    kept = layers.setdefault(key, layer)
    if not kept.parted and _concern(layer) > _concern(kept):
        layers[key] = layer


def _concern(layer: Layer) -> tuple[bool, bool, float]:
    return layer.parted, layer.verdict == "unverified", layer.error


def compare(
    a: Reader, b: Reader, offset: int, tolerance: float | None, renames: Mapping[str, str]
) -> Diff:
    matches = matcher(a.pattern)
    declared = [name.name for name in a.catalog.declared]
    if declared and not any(map(matches, declared)):
        similar = ", ".join(map(repr, close_names(a.pattern, declared)))
        hint = f"; try {similar}" if similar else ""
        raise NotFound(f"no name of A matches {a.pattern!r}{hint}")
    walk = _Walk((a, b), a, tolerance, renames)
    partners = walk.pairing.partners
    taken = set(chain.from_iterable(partners.values()))
    if all(matches(key.name) for key in taken):
        b.pattern = a.pattern  # spares reading values that nothing is compared with
    walk.run(offset)
    if walk.first and tolerance is None and not a.is_whole:
        # What looks like a jump may have built up in the tensors that were left out.
        whole = _Walk((a.whole(), b.whole()), a, tolerance, renames)
        if whole.run(offset):
            walk = whole
        walk.first_outside = whole.first_outside
    shared = _shared_steps(a, b, offset)
    verdict: Verdict = "identical" if walk.compared else "incomparable"
    if walk.first:
        verdict = "drift" if walk.first.verdict == "drift" else "diverged"
    elif walk.first_difference:
        verdict = "rounding"
    alone = _steps_alone(a, b, taken, offset)
    result = Diff(
        a=a.side,
        b=b.side,
        verdict=verdict,
        first=walk.first,
        first_difference=walk.first_difference,
        layers=tuple(walk.layers.values()),
        only_a=tuple(label(key) for key in a.catalog.seen if key not in partners),
        only_b=tuple(label(k) for k in b.catalog.seen if k not in taken and matches(k.name)),
        steps=walk.steps,
        compared=walk.compared,
        caveats=(
            *_step_caveats(a, b, len(shared), 0 if walk.first else alone),
            *_tensor_caveats(walk),
            *_rename_caveats(a, renames),
        ),
    )
    return result.omitting(*_omissions(walk, result, alone))


def _steps_alone(a: Reader, b: Reader, partners: set[TensorRef], offset: int) -> int:
    """How many steps have selected tensors on one side, and no tensors on the other."""
    theirs = b.steps
    if a.pattern != "*":
        theirs = {e.step for e in b.events(b.chosen_steps, False) if TensorRef.of(e) in partners}
    only_a = sum(step + offset not in b.steps for step in a.steps)
    return only_a + sum(step - offset not in a.steps for step in theirs)


def _omissions(walk: _Walk, result: Diff, steps_alone: int) -> Iterator[Omission]:
    outputs = walk.pairing.outputs
    if not outputs <= walk.layers.keys():  # they are outside the selection
        outputs = set()
    if walk.by_stats or walk.unreadable:
        yield "values"
    if (result.only_a or result.only_b) and not outputs:
        yield "names"
    if any(key in outputs or not outputs for key in walk.unmatched):
        yield "events"
    if steps_alone:
        yield "steps"


def _step_caveats(a: Reader, b: Reader, shared: int, alone: int) -> Iterator[str]:
    what = "tensors" if a.is_whole else "tensors in the selection"
    spans = [
        f"{side} has steps {min(steps)} to {max(steps)}" if steps else f"{side} has no {what}"
        for side, steps in (("A", a.steps), ("B", b.steps))
    ]
    if not shared:
        advice = " A step offset lines them up." if a.steps and b.steps else ""
        yield f"No step is on both sides: {spans[0]}, and {spans[1]}.{advice}"
    elif alone:
        yield (
            f"Left out {counted(alone, 'step')} on one side only: {spans[0]}, and {spans[1]}. "
            "Select the steps that they share to verify those."
        )


def _tensor_caveats(walk: _Walk) -> Iterator[str]:
    if walk.first_outside:
        when = "earlier" if walk.first else "elsewhere"
        yield f"Outside the selection they part {when}, in {walk.first_outside.place}."
    if walk.by_stats:
        yield (
            f"Compared {counted(walk.by_stats, 'tensor')} by statistics alone, which can hide a "
            "difference: watch values on both sides, in a recording with room for them."
        )
    unread = walk.unreadable + walk.empty
    if unread:
        yield f"Left out {counted(unread, 'tensor')} with neither values nor statistics."
    if walk.unmatched:
        yield f"Left out {counted(walk.unmatched.total(), 'tensor')} that one side sent more often."


def _rename_caveats(a: Reader, renames: Mapping[str, str]) -> Iterator[str]:
    for ours in renames:
        if not any(map(matcher(ours), (key.name for key in a.catalog.seen))):
            yield f"No tensor of A matches {ours!r}, so its pairing was not used."
