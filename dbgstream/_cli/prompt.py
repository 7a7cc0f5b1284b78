"""The prompt at a paused tensor: what can be typed there."""

import re
import shlex
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np

from .._core import edits
from .._core.dtypes import Array
from .._core.errors import InvalidArgument, Unsupported
from .._core.events import TensorEvent
from .._core.paths import user_path
from .._core.patterns import close_names
from .._core.stats import summarize
from .._core.wording import counted
from .._query import values
from .._store.files import private
from .._store.npy import read_npy, storable
from . import detail
from .describe import element
from .terminal import say

# Usage and help by command. The first word is its name.
HELP = {
    "stats": "statistics",
    "hist": "a histogram",
    "where": "where the NaNs and infinities are",
    "print [SLICE]": "the value, or a slice of it: p [0, 2:5]",
    "set [SLICE] VALUE": "set it, or a slice, to a constant or a file: set [3] 0, set good.npy",
    "fix [CONSTANT]": "replace every NaN and infinity, with 0 unless you say",
    "undo": "drop your edits",
    "save FILE": "write the value to a .npy file",
    "step": "go on, and pause at the next tensor",
    "continue": "go on to the next match",
    "skip": "go on, and have the job drop this step's update",
    "quit": "release the job unedited and leave; so does Ctrl-C",
    "help": "this list; p, s, c and q are short for print, step, continue and quit",
}
LOOKING = ["stats", "hist", "where", "print [SLICE]", "save FILE"]
_SHORT = {
    "p": "print",
    "s": "step",
    "n": "step",
    "next": "step",
    "c": "continue",
    "cont": "continue",
    "q": "quit",
    "exit": "quit",
    "h": "help",
    "?": "help",
}


def commands(usages: Iterable[str]) -> list[str]:
    return [usage.split()[0] for usage in usages]


def split(line: str, usages: Collection[str]) -> tuple[str, str]:
    """The command's full name, and the rest. A bare slice means `print`."""
    word = re.split(r"[\s\[]", line.strip())[0]
    rest = line.strip().removeprefix(word).strip()
    command = _SHORT.get(word.lower(), word.lower()) or "print"
    if command not in commands(usages):
        # Not for a short form: `s` must not be taken for `stop`.
        close = [] if word.lower() in _SHORT else close_names(command, commands(usages), 1)
        raise InvalidArgument(f"unknown command {word!r}: try {close[0] if close else 'help'}")
    if rest and command in usages:  # its usage is the bare name
        raise InvalidArgument(f"{command} takes nothing after it")
    return command, rest


class Draft:
    """A paused tensor and the edits made to it so far. The job sees none until it goes on."""

    def __init__(self, event: TensorEvent, read_only: str | None) -> None:
        self._event = event
        self._read_only = read_only
        self.edited: Array | None = None

    def do(self, command: str, rest: str) -> None:
        actions: dict[str, Callable[[], None]] = {
            "stats": self.stats,
            "hist": lambda: detail.print_histogram(self._value, summarize(self._value)),
            "where": lambda: detail.print_nonfinite(self._value, summarize(self._value)),
            "print": lambda: self._print(rest),
            "set": lambda: self._set(rest),
            "fix": lambda: self._fix(rest or "0"),
            "undo": self._undo,
            "save": lambda: self._save(rest),
        }
        actions[command]()

    @property
    def _value(self) -> Array:
        value = self._event.value if self.edited is None else self.edited
        if value is None:
            raise Unsupported(f"this tensor has no value: {self._event.missing}")
        return value

    def stats(self) -> None:
        stats = self._event.stats if self.edited is None else summarize(self.edited)
        if stats:
            detail.print_stats(stats)
        else:
            say(f"No value: {self._event.missing}.")

    def _print(self, index: str) -> None:
        if index:
            detail.print_slice(self._value, values.parse_index(index))
        else:
            detail.print_values(self._value)

    def _check_editable(self) -> None:
        if self._read_only:
            raise Unsupported(f"this tensor cannot be edited: {self._read_only}")

    def _set(self, text: str) -> None:
        self._check_editable()
        # `set [1, 2]` is a list; `set [1, 2] 0` is a slice and a constant.
        sliced = re.fullmatch(r"(\[[^\[\]]*\])\s*=?\s*(\S.*)", text)
        index, source = sliced.groups() if sliced else ("", text.removeprefix("=").strip())
        if not source:
            raise InvalidArgument("set needs a value: set 0, set [0, :] 1.5 or set good.npy")
        where = values.parse_index(index)
        part, new = values.take(self._value, where), self._read(source)
        if new.ndim and new.shape != part.shape:
            raise InvalidArgument(
                f"the new value has shape {list(new.shape)}; "
                f"the {'slice' if index else 'tensor'} has {list(part.shape)}"
            )
        edited = self._value.copy() if self.edited is None else self.edited
        values.take(edited, where)[...] = new
        self._keep(edited, f"Set {counted(part.size, 'element')}")

    def _read(self, text: str) -> Array:
        dtype = self._event.dtype
        if not text.rstrip("'\"").lower().endswith(".npy"):
            return values.parse_constant(text, dtype)
        array = read_npy(_file(text))
        converted = edits.convert(array, dtype)
        if array.dtype.name != converted.dtype.name and dtype != "string":
            say(f"Converted {array.dtype.name} to {dtype}.")
        return converted

    def _fix(self, text: str) -> None:
        self._check_editable()
        count = summarize(self._value).nonfinite
        if not count:
            say("Every element is finite: nothing to replace.")
            return
        constant = values.parse_constant(text, self._event.dtype)
        if constant.ndim:
            raise InvalidArgument("fix takes one number")
        done = f"Replaced {counted(count, 'element')} with {element(constant.item())}"
        self._keep(values.replace_nonfinite(self._value, constant), done)

    def _keep(self, edited: Array, done: str) -> None:
        assert self._event.value is not None
        if edits.is_same(edited, self._event.value):
            self.edited = None
            say("That is the job's own value: there is no edit to send.")
            return
        self.edited = edited
        say(f"{done}. The job gets this when you continue or step.")

    def _undo(self) -> None:
        self.edited = None
        say("Back to the job's own value.")

    def _save(self, text: str) -> None:
        if not text:
            raise InvalidArgument("save needs a file name, such as bad.npy")
        path, array = _file(text), storable(self._value)
        if path.suffix.lower() != ".npy":
            path = Path(f"{path}.npy")
        with open(path, "xb", opener=private) as file:
            np.save(file, array, allow_pickle=False)
        say(f"Saved {path}.")


def _file(text: str) -> Path:
    """A path typed plainly, spaces and all, or quoted as a terminal pastes it."""
    with suppress(ValueError):
        (text,) = shlex.split(text)
    return user_path(text)
