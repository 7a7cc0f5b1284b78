"""What to tell a tfdbg client about its gates, and when it waits for an answer. No I/O.

The client keeps one table per process, which outlives its streams and this listener, and
nothing on the wire says which process a stream is from. So each answer to core metadata
states everything: it sets the keys that rules want, and clears any that may be left over.
"""

from collections import deque
from collections.abc import Iterable

from .._core import limits
from .._core.events import IDENTITY
from .._core.rules import BREAK, RuleSet
from .._wire.tfdbg import DISABLED, READ_ONLY, READ_WRITE, Key, encode_reply

States = dict[Key, int]


def _encode(states: States) -> bytes:
    changes = []
    for key, state in states.items():
        if state == DISABLED:  # TensorFlow logs an error when it is told to drop an absent key
            changes.append((READ_ONLY, key))
        changes.append((state, key))
    return encode_reply(changes)


class GateBook:
    """What is known of one job's keys, over all its streams."""

    def __init__(self) -> None:
        self.gated: dict[Key, bool] = {}
        self.last_told: States = {}
        self._maybe_set: dict[Key, None] = {}
        self._cache: tuple[object, States, bytes] = None, {}, b""

    def learn(self, key: Key, gated: bool | None) -> None:
        """None: met in a tensor and in no graph, so an earlier listener may have set it."""
        if len(self.gated) < limits.NAMES:
            self.gated[key] = bool(gated)
            if gated is None:
                self._maybe_set[key] = None

    def states(self, rules: RuleSet, step: int) -> tuple[States, bytes]:
        """The state of every key that is or may be set, and the reply that says so."""
        version = rules, len(self.gated), len(self._maybe_set), step if rules.periodic else 0
        if version != self._cache[0]:
            exact = (rule for rule in rules.rules if "*" not in rule.pattern)
            named = [(rule.pattern, rule.slot or 0, rule.op or IDENTITY) for rule in exact]
            states = dict.fromkeys(self._maybe_set, DISABLED)
            for key in [*self.gated, *named] if rules.rules else ():
                due = [t for t in rules.gate(*key).triggers if step % t.every == 0]
                if due:
                    states[key] = READ_WRITE if due[0].strength == BREAK else READ_ONLY
                    self._maybe_set[key] = None
            self._cache = version, states, _encode(states)
        return self._cache[1:]


class Conversation:
    """What one stream has been told."""

    def __init__(self, book: GateBook) -> None:
        self._book = book
        self._told = book.last_told
        self._since: States = {}
        self._has_breakpoints = READ_WRITE in self._told.values()
        # Keys at which the client may be waiting because of an earlier listener.
        self.suspects: deque[Key] = deque(maxlen=8)

    def _state(self, key: Key) -> int | None:
        return self._since.get(key) or self._told.get(key)

    def open_run(self, rules: RuleSet, step: int, new_keys: Iterable[Key]) -> bytes:
        """The answer to core metadata. `new_keys` are those of graphs that came before it."""
        self._told, reply = self._book.states(rules, step)
        self._book.last_told = self._told
        self._has_breakpoints = READ_WRITE in self._told.values()
        self._since = {key: DISABLED for key in new_keys if key not in self._told}
        return reply + _encode(self._since)

    def awaits_reply(self, key: Key) -> bool:
        """Call once for each tensor that arrives."""
        state = self._state(key)
        if state is None:
            is_new = key not in self._book.gated
            # A needless reply would end the next real pause at once, so it must be worth that.
            if (is_new or not self._has_breakpoints) and key not in self.suspects:
                self.suspects.append(key)
        if key not in self._book.gated:
            self._book.learn(key, None)
        return state == READ_WRITE

    def leave_breakpoint(self, key: Key, rules: RuleSet, step: int) -> bytes:
        """Governs the rest of the run."""
        # Another thread may be waiting at another breakpoint, which must not vanish under it.
        wanted, _ = self._book.states(rules, step)
        if wanted is self._told and not self._since:
            return b""
        changes = {
            other: state
            for other, state in wanted.items()
            if state != (self._state(other) or DISABLED)
            and (other == key or self._state(other) != READ_WRITE)
        }
        self._since.update(changes)
        return _encode(changes)

    def nudge(self) -> bytes:
        """Frees a client that has gone silent at a breakpoint that this listener never set."""
        key = self.suspects.pop()
        if self._state(key) is not None:
            return b""
        self._since[key] = DISABLED
        return _encode({key: DISABLED})

    def close_run(self, rules: RuleSet, step: int) -> bytes | None:
        """After the half-close, for a client whose next stream may lack metadata."""
        wanted, reply = self._book.states(rules, step)
        self._book.last_told = wanted
        unchanged = all((self._state(key) or DISABLED) == state for key, state in wanted.items())
        return None if unchanged else reply
