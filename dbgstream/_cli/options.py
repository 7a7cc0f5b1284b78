"""Options that several commands share, and parsers for what people type."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

from .._core.errors import InvalidArgument
from .._core.paths import user_path
from .._core.policies import POLICIES

_LAST_STEP = (1 << 63) - 1


def parse_path(text: str) -> Path:
    try:
        return user_path(text)
    except InvalidArgument as error:
        raise BadParameter(str(error)) from None


def path_option(flag: str, metavar: str, text: str) -> Any:
    return Option(flag, metavar=metavar, parser=parse_path, help=text)


def whole(
    flag: str, text: str, lowest: int = 0, highest: int = (1 << 31) - 1, short: str = ""
) -> Any:
    """An option for a whole number. Typer's own would print the bounds in every help text."""

    def parse(typed: str) -> int:
        with suppress(ValueError):
            if lowest <= int(typed) <= highest:
                return int(typed)
        raise BadParameter(f"{typed!r} is not a whole number from {lowest} to {highest}")

    return Option(flag, *short.split(), metavar="N", parser=parse, help=text)


def policy_option(default: str) -> Any:
    def parse(typed: str) -> str:
        policy = typed.strip().lower()
        if policy not in POLICIES:
            raise BadParameter(f"{typed!r} is not one of {', '.join(POLICIES)}")
        return policy

    text = f"At a NaN: continue, skip the update, pause before it, or stop and save. {default}"
    return Option("--on-fault", metavar="POLICY", parser=parse, help=text, show_default=False)


def parse_size(text: str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d+)?(?:e\d\d?)?)\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    if not found:
        raise BadParameter(f"cannot read the size {text!r}: write it like 500MB or 1.5GiB")
    amount, prefix, binary = found.groups()
    size = float(amount) * (1024 if binary else 1000) ** " kmgt".index(prefix or " ")
    if not 1 <= size < 1 << 63:
        raise BadParameter(f"the size {text!r} is out of range")
    return int(size)


def parse_steps(text: str) -> range:
    first, colon, stop = (part.strip() for part in text.partition(":"))
    try:
        start = int(first or 0) if colon else int(first)
        steps = range(start, int(stop or _LAST_STEP) if colon else start + 1)
    except ValueError:
        raise BadParameter(f"cannot read {text!r}: write a step like 40, or 10:20") from None
    if not 0 <= steps.start < steps.stop <= _LAST_STEP:
        raise BadParameter(f"{text!r} holds no step: they count from 0, and A:B stops before B")
    return steps


Pattern = Annotated[
    str,
    Argument(
        metavar="PATTERN",
        callback=lambda value: value.strip(),
        help="Tensor names, where * matches any text. Quote it: 'dense/*'.",
    ),
]
Url = Annotated[
    str | None,
    Option(
        "--url",
        metavar="URL",
        help="The listener. Default: DBGSTREAM_URL, else all of yours on this machine.",
    ),
]
Token = Annotated[
    str | None,
    Option(
        "--token",
        metavar="TOKEN",
        help="The listener's token. Default: DBGSTREAM_TOKEN, else that of `dbgstream serve`.",
    ),
]
Records = Annotated[
    list[Path] | None,
    path_option(
        "--record",
        "DIR",
        "Read this recording, not a live listener. Repeat to read several as one.",
    ),
]
MaxSize = Annotated[
    int | None,
    Option(
        "--max-size", metavar="SIZE", parser=parse_size, help="Keep at most this, such as 20GB."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Run = Annotated[str | None, Option("--run", metavar="RUN", help="Only this run.")]
Rank = Annotated[int | None, whole("--rank", "Only this rank.")]
Request = Annotated[
    str | None,
    Option(
        "--request",
        metavar="ID",
        parser=lambda text: text.strip(),
        help="Only this request of a server, or those that match a pattern such as 'cart-*'.",
    ),
]
Slot = Annotated[int | None, whole("--slot", "Only this output slot.")]
Op = Annotated[str | None, Option("--op", metavar="OP", help="Only this debug op.")]
When = Annotated[
    str | None,
    Option(
        "--when",
        metavar="CONDITION",
        help="Only if this holds: nan, nonfinite, or such as 'absmax > 1e4' "
        "(min max mean std norm zeros).",
    ),
]
Every = Annotated[int | None, whole("--every", "Only every Nth step.", lowest=1)]
Steps = Annotated[
    range | None,
    Option(
        "--step",
        metavar="N|A:B",
        parser=parse_steps,
        help="Only this step, or the steps from A up to but not including B.",
    ),
]
