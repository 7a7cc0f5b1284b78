"""Name patterns: `*` matches any text, and everything else is itself."""

import difflib
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Generic, TypeVar

from .errors import InvalidArgument
from .events import check_text

T = TypeVar("T")


def check_pattern(pattern: str) -> None:
    check_text("a pattern", pattern)
    if not pattern:
        raise InvalidArgument("the pattern is empty; use '*' for every name")


def matcher(pattern: str) -> Callable[[str], bool]:
    """A test for names. Linear in the name: a regular expression could backtrack for hours."""
    if "*" not in pattern:
        return pattern.__eq__
    head, *middle, tail = pattern.split("*")

    def matches(name: str) -> bool:
        position, end = len(head), len(name) - len(tail)
        if position > end or not (name.startswith(head) and name.endswith(tail)):
            return False
        for part in middle:
            position = name.find(part, position, end)
            if position < 0:
                return False
            position += len(part)
        return True

    return matches


_known_matcher = lru_cache(1 << 14)(matcher)


def selects_request(pattern: str | None, request: str | None) -> bool:
    """None selects everything, and `*` whatever is in some request."""
    return pattern is None or (request is not None and _known_matcher(pattern)(request))


def close_names(wanted: str, names: Iterable[str], count: int = 3) -> list[str]:
    """Suggestions for a name or pattern that matched nothing."""
    text = wanted.replace("*", "").strip().lower()
    known = list(dict.fromkeys(names))
    containing = sorted((name for name in known if text and text in name.lower()), key=len)
    similar = difflib.get_close_matches(wanted, known, count)
    return list(dict.fromkeys(similar[:1] + containing + similar))[:count]


class PatternIndex(Generic[T]):
    """Finds which of many patterns match a name, trying only those that share an end with it."""

    def __init__(self, entries: Iterable[tuple[str, T]]) -> None:
        self._by_head: dict[str, list[tuple[Callable[[str], bool], T]]] = {}
        self._by_tail: dict[str, list[tuple[Callable[[str], bool], T]]] = {}
        for pattern, value in entries:
            head, tail = pattern.partition("*")[0], pattern.rpartition("*")[2]
            table, end = (self._by_head, head) if len(head) >= len(tail) else (self._by_tail, tail)
            table.setdefault(end, []).append((matcher(pattern), value))
        self._head_sizes = sorted({len(head) for head in self._by_head})
        self._tail_sizes = sorted({len(tail) for tail in self._by_tail})

    def find(self, name: str) -> Iterator[T]:
        size = len(name)
        groups = [self._by_head.get(name[:n]) for n in self._head_sizes if n <= size]
        groups += [self._by_tail.get(name[-n:]) for n in self._tail_sizes if n <= size]
        return (value for group in groups if group for matches, value in group if matches(name))
