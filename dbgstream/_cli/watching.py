"""`watch`, `unwatch` and `tail`: opening and closing gates."""

from collections.abc import Sequence
from typing import Annotated, cast

import anyio
from typer import Argument, Option

from .._core.errors import InvalidArgument, NotFound
from .._core.jsonable import jsonable
from .._core.rules import ActiveRule, Mode, Rule, rule_fields
from .._core.wording import counted
from .describe import EventLines, rule_line
from .matching import caution, check_matches, relay_notices
from .options import Every, Json, Op, Pattern, Rank, Request, Run, Slot, Token, Url, When, whole
from .sources import connect
from .terminal import Line, print_json, say

WatchMode = Annotated[
    str,
    Option("--mode", metavar="stats|values", help="Ask for statistics only, or for values too."),
]


def _mode(text: str) -> Mode:
    word = text.strip().lower()
    if word == "break":
        raise InvalidArgument("a pause needs someone to end it: use `dbgstream break PATTERN`")
    if word not in ("stats", "values"):
        raise InvalidArgument(f"unknown mode {text!r}: use stats or values")
    return cast(Mode, word)


def _rule_line(rule: ActiveRule) -> Line:
    return [f"rule {rule.id}: {rule.mode} of ", *rule_line(rule)]


async def watch(
    pattern: Pattern,
    mode: WatchMode = "stats",
    when: When = None,
    every: Every = None,
    slot: Slot = None,
    op: Op = None,
    run: Run = None,
    rank: Rank = None,
    request: Request = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Open gates until `unwatch`. The listener keeps what arrives."""
    wish = Rule(pattern, _mode(mode), when, every, slot, op, run, rank, request)
    async with connect(url, token) as client:
        rule = await client.watch(**rule_fields(wish))
        matches = await check_matches(client, rule)
    for job in rule.unconfirmed:
        caution(f"{job} has not applied the rule yet")
    if as_json:
        print_json(jsonable(rule) | {"matches": matches})
    else:
        say("Added ", *_rule_line(rule), f". It matches {counted(matches, 'name')} so far.")


async def unwatch(
    which: Annotated[
        str | None, Argument(metavar="RULE", help="A rule's number, or its exact pattern.")
    ] = None,
    rule_id: Annotated[
        int | None,
        Option("--id", metavar="N", help="A rule's number, where patterns are numbers too."),
    ] = None,
    every_rule: Annotated[
        bool, Option("--all", help="Every rule but those of a running `tail` or `break`.")
    ] = False,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Remove rules, which closes their gates."""
    if (which is not None) + (rule_id is not None) + every_rule != 1:
        raise InvalidArgument(
            "give a rule's number or pattern, or --all; `dbgstream status` lists them"
        )
    async with connect(url, token) as client:
        rules = (await client.status()).rules
        chosen = (
            [r for r in rules if not r.attached] if every_rule else _pick(rules, which, rule_id)
        )
        for rule in chosen:
            await client.unwatch(rule)
    if as_json:
        print_json(chosen)
        return
    for rule in chosen:
        say("Removed ", *_rule_line(rule))
    if not chosen:
        say("There were no rules to remove.")


def _pick(rules: Sequence[ActiveRule], which: str | None, rule_id: int | None) -> list[ActiveRule]:
    typed = str(rule_id) if which is None else which.strip()
    by_number = [rule for rule in rules if str(rule.id) == typed]
    by_pattern = [rule for rule in rules if which and rule.pattern == typed and not rule.attached]
    # The modules of a PyTorch Sequential are named 0, 1, 2.
    if by_number and by_pattern and by_number != by_pattern:
        raise InvalidArgument(
            f"{typed} is both a rule's number and the pattern of rule {by_pattern[0].id}: "
            f"use --id {typed} or --id {by_pattern[0].id}"
        )
    if len(by_number) > 1:
        patterns = " or ".join(repr(rule.pattern) for rule in by_number)
        raise InvalidArgument(f"several listeners have a rule {typed}: name {patterns}")
    if not by_number and not by_pattern:
        listed = ", ".join(f"{rule.id} ({rule.pattern!r})" for rule in rules[:20])
        raise NotFound(f"no rule is {typed!r}; there is {listed or 'none'}")
    return by_number or by_pattern


async def tail(
    pattern: Pattern = "*",
    mode: WatchMode = "stats",
    when: When = None,
    every: Every = None,
    slot: Slot = None,
    op: Op = None,
    run: Run = None,
    rank: Rank = None,
    request: Request = None,
    count: Annotated[
        int | None, whole("--count", "Stop after N tensors.", lowest=1, short="-n")
    ] = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Print tensors as they arrive. Their gates are open while this runs."""
    rule = Rule(pattern, _mode(mode), when, every, slot, op, run, rank, request)
    lines = EventLines()
    shown = skipped = 0
    async with (
        connect(url, token) as client,
        client.subscribe(**rule_fields(rule), on_full="drop") as events,
        anyio.create_task_group() as tasks,
    ):
        await check_matches(client, rule)
        tasks.start_soon(relay_notices, client, rule, set[str]())
        async for event in events:
            if events.dropped > skipped:
                caution(f"skipped {counted(events.dropped - skipped, 'tensor')} to keep up")
                skipped = events.dropped
            if as_json:
                print_json(
                    jsonable(event) | {"value": event.value if rule.mode == "values" else None}
                )
            else:
                for line in lines(event):
                    say(*line)
            shown += 1
            if shown == count:
                break
        else:
            caution("the listener has closed")
        tasks.cancel_scope.cancel()
