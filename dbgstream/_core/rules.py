"""Rules, which a listener makes, and gates, which are what they come to for one key."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from typing import Any, Literal, NamedTuple

from .conditions import Condition
from .errors import InvalidArgument
from .events import check_index, check_text
from .patterns import PatternIndex, check_pattern
from .refs import Keyed
from .stats import Stats

Mode = Literal["stats", "values", "break"]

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

    def __post_init__(self) -> None:
        check_pattern(self.pattern)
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

    @classmethod
    def of(cls, rule: Rule, rule_id: int = 0) -> "Trigger":
        condition = Condition.parse(rule.when) if rule.when else None
        return cls(STRENGTH[rule.mode], rule.every or 1, condition, rule_id)

    def fires(self, step: int, stats: Callable[[], Stats | None]) -> bool:
        if step % self.every:
            return False
        return self.condition is None or self.condition.holds(stats())


class Gate:
    """The triggers that apply to one key, strongest first."""

    __slots__ = ("fixed", "triggers")

    def __init__(self, triggers: Iterable[Trigger] = ()) -> None:
        self.triggers = sorted(triggers, key=lambda t: (-t.strength, t.every, bool(t.condition)))
        # The answer of `decide`, where it depends on neither step nor value.
        self.fixed: int | None = CLOSED
        if self.triggers:
            first = self.triggers[0]
            self.fixed = first.strength if first.every == 1 and not first.condition else None

    def may_fire(self, step: int) -> bool:
        return any(step % trigger.every == 0 for trigger in self.triggers)

    def may_break(self, step: int) -> bool:
        return any(t.strength == BREAK and step % t.every == 0 for t in self.triggers)

    def decide(self, step: int, stats: Callable[[], Stats | None]) -> int:
        """The strongest mode that fires. Calls `stats` only if a condition needs it."""
        return next((t.strength for t in self.triggers if t.fires(step, stats)), CLOSED)

    def breaking_rules(self, step: int, stats: Callable[[], Stats | None]) -> list[int]:
        return [t.rule_id for t in self.triggers if t.strength == BREAK and t.fires(step, stats)]


SHUT = Gate()


class RuleSet:
    """An unchanging set of rules, indexed so that a thousand cost little more than one."""

    def __init__(self, rules: Iterable[ActiveRule] = ()) -> None:
        self.rules = tuple(rules)
        self.periodic = any((rule.every or 1) > 1 for rule in self.rules)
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
