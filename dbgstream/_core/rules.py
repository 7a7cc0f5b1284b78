"""Rules, which a listener makes, and gates, which are what they come to for one key."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from .conditions import Condition
from .errors import InvalidArgument
from .events import check_index, check_text
from .patterns import PatternIndex, check_pattern, selects_request
from .refs import Keyed
from .request_ids import request_pattern
from .stats import Stats

Mode = Literal["stats", "values", "break"]
GetStats = Callable[[], Stats | None]

# Modes by strength. The last two are tfdbg's READ_ONLY and READ_WRITE.
CLOSED, STATS, VALUES, BREAK = range(4)
STRENGTH = {"stats": STATS, "values": VALUES, "break": BREAK}


@dataclass(frozen=True)
class Rule:
    """A wish to see the tensors whose names match `pattern`. None means any."""

    pattern: str
    mode: Mode = "stats"
    when: str | None = None
    every: int | None = None
    slot: int | None = None
    op: str | None = None
    run: str | None = None
    rank: int | None = None
    request: str | None = None

    def __post_init__(self) -> None:
        check_pattern(self.pattern)
        object.__setattr__(self, "request", request_pattern(self.request))
        if self.mode not in ("stats", "values", "break"):
            raise InvalidArgument(f"unknown mode {self.mode!r}: use stats, values or break")
        if self.when is not None:
            object.__setattr__(self, "when", str(Condition.parse(self.when)))
        for name, lowest in (("every", 1), ("slot", 0), ("rank", 0)):
            if getattr(self, name) is not None:
                object.__setattr__(self, name, check_index(name, getattr(self, name), lowest))
        for name in ("op", "run"):
            if getattr(self, name) is not None:
                check_text(name, getattr(self, name))


@dataclass(frozen=True, kw_only=True)
class ActiveRule(Rule):
    """A rule that a listener holds.

    `unconfirmed` names the connected jobs that had not applied it when `watch` returned.
    `attached` is true if it ends with the subscription or breakpoint that made it.
    """

    id: int
    attached: bool = False
    unconfirmed: tuple[str, ...] = ()


def rule_fields(rule: Any) -> dict[str, Any]:
    """The arguments of `Rule`, from anything that has them as attributes."""
    return {field.name: getattr(rule, field.name) for field in fields(Rule)}


def selects_job(rule: Rule, run: str, rank: int) -> bool:
    return rule.run in (None, run) and rule.rank in (None, rank)


def selects_output(rule: Rule, tensor: Keyed) -> bool:
    return rule.slot in (None, tensor.slot) and rule.op in (None, tensor.op)


class Trigger(NamedTuple):
    strength: int
    every: int = 1
    condition: Condition | None = None
    rule_id: int = 0
    request: str | None = None
    # Whether `request` is an id and no pattern, with None for all that is outside requests.
    is_exact: bool = False

    @classmethod
    def of(cls, rule: Rule, rule_id: int = 0) -> "Trigger":
        condition = Condition.parse(rule.when) if rule.when else None
        return cls(STRENGTH[rule.mode], rule.every or 1, condition, rule_id, rule.request)

    @property
    def is_selective(self) -> bool:
        """Whether it applies to some steps or requests and not to others."""
        return self.every > 1 or self.request is not None or self.is_exact

    def applies(self, step: int, request: str | None) -> bool:
        if step % self.every:
            return False
        return request == self.request if self.is_exact else selects_request(self.request, request)

    def fires(self, step: int, stats: GetStats, request: str | None = None) -> bool:
        if not self.applies(step, request):
            return False
        return self.condition is None or self.condition.holds(stats())


class Gate:
    """The triggers that apply to one key, strongest first."""

    __slots__ = ("fixed", "triggers")

    def __init__(self, triggers: Iterable[Trigger] = ()) -> None:
        self.triggers = sorted(
            triggers, key=lambda t: (-t.strength, t.is_selective, bool(t.condition))
        )
        # The answer of `decide`, where it depends on no step, request or value.
        self.fixed: int | None = CLOSED
        if self.triggers:
            first = self.triggers[0]
            self.fixed = None if first.is_selective or first.condition else first.strength

    def may_fire(self, step: int, request: str | None = None) -> bool:
        return any(trigger.applies(step, request) for trigger in self.triggers)

    def may_break(self, step: int, request: str | None = None) -> bool:
        return any(t.strength == BREAK and t.applies(step, request) for t in self.triggers)

    def decide(self, step: int, stats: GetStats, request: str | None = None) -> int:
        """The strongest mode that fires. Calls `stats` only if a condition needs it."""
        return next((t.strength for t in self.triggers if t.fires(step, stats, request)), CLOSED)

    def breaking_rules(self, step: int, stats: GetStats, request: str | None = None) -> list[int]:
        return [
            t.rule_id
            for t in self.triggers
            if t.strength == BREAK and t.fires(step, stats, request)
        ]


SHUT = Gate()


class RuleSet:
    """An unchanging set of rules, indexed so that a thousand cost little more than one."""

    def __init__(self, rules: Iterable[ActiveRule] = ()) -> None:
        self.rules = tuple(rules)
        self.periodic = any((rule.every or 1) > 1 for rule in self.rules)
        triggers = (Trigger(VALUES, rule.every or 1, request=rule.request) for rule in self.rules)
        # One trigger for each way in which the rules tell steps and requests apart.
        self.selective = tuple(dict.fromkeys(t for t in triggers if t.is_selective))
        self._index = PatternIndex(
            (rule.pattern, (rule, Trigger.of(rule, rule.id))) for rule in self.rules
        )

    def gate(self, name: str, slot: int, op: str) -> Gate:
        if not self.rules:
            return SHUT
        triggers = [
            trigger
            for rule, trigger in self._index.find(name)
            if rule.slot in (None, slot) and rule.op in (None, op)
        ]
        return Gate(triggers) if triggers else SHUT
