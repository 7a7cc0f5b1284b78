"""Reads from a marked jaxpr what each of its values was computed from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from .. import _compat
from .._capture import Setting
from .marks import Mark, Role, mark_of

_MOST_NEAR = 8


@dataclass(frozen=True)
class Facts:
    # The arguments of its own shape that it was computed from, and through how many equations.
    near: dict[int, int] = field(default_factory=dict)
    from_gradient: bool = False
    # If it is a product with a plain scalar: that scalar, and the other operand.
    factor: Any = None
    unscaled: Any = None
    rate: Any = None  # if it is a weight with its update: the learning rate

    @property
    def argument(self) -> int | None:
        return min(self.near, key=self.near.__getitem__, default=None)


class Found(NamedTuple):
    """`is_reachable` is false where its value cannot be carried out: inside a branch, for one."""

    mark: Mark
    aval: Any
    facts: Facts
    is_reachable: bool


class Survey:
    def __init__(self, closed: Any) -> None:
        self.marks: list[Found] = []
        self.has_gradient = False
        # Whether the job tests its gradients for being finite, or replaces their NaN.
        self.tests_gradient = self.repairs_gradient = False
        self._divisors: list[tuple[Any, Facts]] = []
        self._facts: dict[Any, Facts] = {}
        arguments = [Facts({index: 0}) for index in range(len(closed.in_avals))]
        self.outputs = self._read(closed, arguments, Setting(), is_reachable=True)

    def unscales_by(self, factor: Any) -> bool:
        """Whether the job divides its gradients by this, as it does by a loss scale."""
        if _compat.is_literal(factor):
            literals = (atom.val for atom, _ in self._divisors if _compat.is_literal(atom))
            return factor.val > 1 and factor.val in literals
        argument = self._of(factor).argument
        return argument is not None and any(f.argument == argument for _, f in self._divisors)

    def _of(self, atom: Any) -> Facts:
        return Facts() if _compat.is_literal(atom) else self._facts.get(atom, Facts())

    def _read(
        self, closed: Any, operands: Sequence[Facts], setting: Setting, is_reachable: bool
    ) -> list[Facts]:
        jaxpr, _ = _compat.opened(closed)
        self._facts.update(zip(jaxpr.invars, operands, strict=True))
        for eqn in jaxpr.eqns:
            results = self._equation(eqn, setting.enter(eqn), is_reachable)
            self._facts.update(zip(eqn.outvars, results, strict=True))
        return [self._of(atom) for atom in jaxpr.outvars]

    def _equation(self, eqn: Any, setting: Setting, is_reachable: bool) -> list[Facts]:
        name, given, operands = eqn.primitive.name, eqn.params, [*map(self._of, eqn.invars)]
        if mark := mark_of(eqn):
            if setting.is_recomputed:
                return operands
            self.marks.append(Found(mark, eqn.invars[0].aval, operands[0], is_reachable))
            return [Facts(from_gradient=True)] if mark.role is Role.GRADIENT else operands
        is_reachable &= _compat.can_open(eqn)
        body = _compat.called_jaxpr(eqn)
        if name in ("scan", "shard_map") or body is not None:
            return self._read(
                given["jaxpr"] if body is None else body, operands, setting, is_reachable
            )
        if name == "while":
            return self._read(
                given["body_jaxpr"], operands[given["cond_nconsts"] :], setting, False
            )
        if name == "cond":
            cases = [self._read(each, operands[1:], setting, False) for each in given["branches"]]
            return [_joined(each) for each in zip(*cases, strict=True)]
        if setting.is_backward:
            self.has_gradient = True
            return [Facts(from_gradient=True)] * len(eqn.outvars)
        return [self._result(eqn, operands, var.aval) for var in eqn.outvars]

    def _result(self, eqn: Any, operands: list[Facts], aval: Any) -> Facts:
        name, atoms = eqn.primitive.name, eqn.invars
        alike = [
            f for atom, f in zip(atoms, operands, strict=True) if _size(atom.aval) == _size(aval)
        ]
        facts = _joined(alike, steps=1)
        facts = replace(facts, from_gradient=any(each.from_gradient for each in operands))
        if facts.from_gradient:
            self.tests_gradient |= name == "is_finite"
            self.repairs_gradient |= name in ("is_finite", "ne") and atoms[0] is atoms[-1]
        if name == "div" and operands[0].from_gradient:
            self._divisors.append((atoms[1], operands[1]))
        if name == "mul":
            scalars = [at for at in (0, 1) if not atoms[at].aval.shape]
            scalars = [at for at in scalars if not operands[at].from_gradient]
            # Of two scalars, a constant or an argument is the factor.
            scalars.sort(key=lambda at: not (_compat.is_literal(atoms[at]) or operands[at].near))
            if scalars:
                return replace(facts, factor=atoms[scalars[0]], unscaled=atoms[1 - scalars[0]])
        if name in ("add", "sub"):
            for weight, update in (operands, operands[::-1]):
                if 0 in weight.near.values() and update.from_gradient:
                    return replace(facts, factor=None, rate=update.factor)
        keeps_factor = name in ("div", "select_n", "convert_element_type")
        return facts if keeps_factor else replace(facts, factor=None)


def _joined(several: Sequence[Facts], steps: int = 0) -> Facts:
    near: dict[int, int] = {}
    for facts in several:
        for argument, distance in facts.near.items():
            near[argument] = min(near.get(argument, distance + steps), distance + steps)
    return Facts(
        dict(sorted(near.items(), key=lambda item: item[1])[:_MOST_NEAR]),
        any(each.from_gradient for each in several),
        factor=next((each.factor for each in several if each.factor is not None), None),
        rate=next((each.rate for each in several if each.rate is not None), None),
    )


def _size(aval: Any) -> int:
    size: int = getattr(aval, "size", -1)
    return size
