"""What to tell a tfdbg client about its gates, and when it waits for an answer. No I/O.

The client keeps one table per process, which outlives its streams and this listener, and
nothing on the wire says which process a stream is from. So each answer to core metadata
states everything: it sets the keys that rules want, and clears any that may be left over.
"""

from collections import deque
from collections.abc import Iterable

from ..._core import limits
from ..._core.events import IDENTITY
from ..._core.rules import BREAK, SHUT, Gate, RuleSet
from ..._wire.tfdbg.service import DISABLED, READ_ONLY, READ_WRITE, Key, encode_reply

States = dict[Key, int]

# Clearing thousands of keys would slow every run for ever. A process that sleeps through this
# many runs of others is put right when it sends a tensor that nobody asked for.
_CLEARINGS = 50
_MOST_CACHED = 16
_MOST_THREADS = 1024


def _encode(states: States) -> bytes:
    changes = []
    for key, state in states.items():
        if state == DISABLED:  # TensorFlow logs an error when it is told to drop an absent key
            changes.append((READ_ONLY, key))
        changes.append((state, key))
    return encode_reply(changes)


class JobGates:
    """What is known of one job's keys, over all its streams."""

    def __init__(self) -> None:
        self.gated: dict[Key, bool | None] = {}  # None: met in a tensor and in no graph
        self.last_told: States = {}
        self._maybe_set: dict[Key, None] = {}
        self._rules: RuleSet | None = None
        self._gates: dict[Key, Gate] = {}
        self._periods: set[int] = set()
        self._answers: dict[frozenset[int], tuple[States, bytes]] = {}
        self._runs = 0

    def learn(self, key: Key, gated: bool | None) -> None:
        if len(self.gated) < limits.NAMES and self.gated.get(key, "new") != gated:
            self.gated[key], self._rules = gated, None

    def may_be_set(self, key: Key) -> None:
        if key not in self._maybe_set and len(self._maybe_set) < limits.NAMES:
            self._maybe_set[key] = self._rules = None

    def count_run(self) -> None:
        self._runs += 1
        if self._runs == _CLEARINGS and self._rules and len(self._maybe_set) > len(self._gates):
            self._maybe_set, self._rules = {}, None

    def states(self, rules: RuleSet, step: int | None) -> tuple[States, bytes]:
        """The state of every key that is or may be set, and the reply that says so.

        With no `step`, a key is open if it is at any step.
        """
        if rules is not self._rules:
            self._match(rules)
        due = frozenset(every for every in self._periods if step is None or step % every == 0)
        if due not in self._answers:
            if len(self._answers) == _MOST_CACHED:
                self._answers.clear()
            states = dict.fromkeys(self._maybe_set, DISABLED)
            for key, gate in self._gates.items():
                if first := next((t for t in gate.triggers if t.every in due), None):
                    states[key] = READ_WRITE if first.strength == BREAK else READ_ONLY
            if READ_WRITE in states.values():
                # These arrive whatever their state, and a nudge would end a real pause early.
                ungated = (key for key, gated in self.gated.items() if not gated)
                states = dict.fromkeys(ungated, DISABLED) | states
            self._answers[due] = states, _encode(states)
        return self._answers[due]

    def _match(self, rules: RuleSet) -> None:
        exact = (rule for rule in rules.rules if "*" not in rule.pattern)
        named = [(rule.pattern, rule.slot or 0, rule.op or IDENTITY) for rule in exact]
        keys = [*self.gated, *named] if rules.rules else ()
        self._gates = {key: gate for key in keys if (gate := rules.gate(*key)) is not SHUT}
        self._maybe_set.update(dict.fromkeys(self._gates))
        self._periods = {t.every for gate in self._gates.values() for t in gate.triggers}
        self._rules, self._answers, self._runs = rules, {}, 0


class StreamGates:
    """What one stream has been told. If it `continues`, it starts where the last one ended."""

    def __init__(self, job: JobGates, continues: bool = False) -> None:
        self._job = job
        self._told = job.last_told if continues else {}
        self._since: States = {}
        self._has_changed = False
        self.has_breakpoints = READ_WRITE in self._told.values()
        # The latest keys at which the client may be waiting because of an earlier listener.
        self.suspects: deque[Key] = deque(maxlen=_MOST_THREADS)

    def _state(self, key: Key) -> int | None:
        return self._since.get(key) or self._told.get(key)

    def open_run(self, rules: RuleSet, step: int | None, new_keys: Iterable[Key]) -> bytes:
        """The answer to core metadata. `new_keys` are those of graphs that came before it."""
        self._job.count_run()
        self._told, reply = self._job.states(rules, step)
        self._job.last_told = self._told
        self.has_breakpoints = READ_WRITE in self._told.values()
        self._since = {key: DISABLED for key in new_keys if key not in self._told}
        return reply + _encode(self._since)

    def awaits_reply(self, key: Key, has_old_keys: bool) -> bool:
        """Call once for each tensor. `has_old_keys`: the client's table may be older than we."""
        state, gated = self._state(key), self._job.gated
        if key not in gated:
            self._job.learn(key, None)
        if state is None and has_old_keys:
            self.suspects.append(key)
            if gated.get(key) is not False:
                self._job.may_be_set(key)
        return state == READ_WRITE

    def leave_breakpoint(self, key: Key, rules: RuleSet, step: int | None, paused: bool) -> bytes:
        """Governs the rest of the run.

        Other threads test their gates after they have sent. So a breakpoint that one may be
        waiting at stays, and new ones come only after a real pause, when none is in between.
        """
        wanted, _ = self._job.states(rules, step)
        if wanted is self._told and not self._has_changed:
            return b""
        self._has_changed = True
        changes = {
            other: state
            for other, state in wanted.items()
            if state != (self._state(other) or DISABLED)
            and (other == key or self._state(other) != READ_WRITE)
            and (paused or state != READ_WRITE)
        }
        self._since.update(changes)
        return _encode(changes)

    def nudge(self) -> bytes:
        """Frees a client that has gone silent at a breakpoint that this listener never set."""
        key = self.suspects.pop()
        if self._state(key) is not None:
            return b""
        self._job.may_be_set(key)
        self._since[key] = READ_ONLY
        return _encode({key: READ_ONLY})

    def close_run(self, rules: RuleSet, step: int | None) -> bytes | None:
        """After the half-close, for a client whose next stream may lack metadata."""
        wanted, reply = self._job.states(rules, step)
        self._job.last_told = wanted
        unchanged = all((self._state(key) or DISABLED) == state for key, state in wanted.items())
        return None if unchanged else reply
