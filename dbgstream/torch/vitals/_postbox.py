"""Numbers that wait on their device for a read that the step makes anyway."""

from collections.abc import Callable, Iterator, Sequence

from torch import Tensor

from ..capture import _checks as checks

Receiver = Callable[[Iterator[float]], None]


class Postbox:
    """Receivers are called in the order of posting."""

    def __init__(self) -> None:
        self._letters: list[tuple[Sequence[Tensor], Receiver]] = []

    def __len__(self) -> int:
        return len(self._letters)

    def post(self, scalars: Sequence[Tensor], receiver: Receiver) -> None:
        if not self._letters and checks.reads_are_free(scalars):
            receiver(iter(checks.read(scalars)))
        else:
            self._letters.append((scalars, receiver))

    def scalars(self) -> list[Tensor]:
        return [scalar for scalars, _ in self._letters for scalar in scalars]

    def deliver(self, numbers: Sequence[float]) -> None:
        """Takes the values of what `scalars` has returned."""
        start = 0
        while self._letters and start + len(self._letters[0][0]) <= len(numbers):
            scalars, receiver = self._letters.pop(0)
            receiver(iter(numbers[start : start + len(scalars)]))
            start += len(scalars)

    def flush(self) -> None:
        if self._letters:
            self.deliver(checks.read(self.scalars()))
