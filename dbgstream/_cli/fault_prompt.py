"""The prompt at a fault that holds a job: what can be typed there."""

import time
from functools import partial
from typing import TYPE_CHECKING

from anyio.from_thread import BlockingPortal

from .._core.errors import InvalidArgument, NotFound
from .._core.patterns import close_names, matcher
from .._core.policies import Decision
from .._core.refs import PARAMETER_KIND, gradient_of, primal_of
from . import describe, prompt
from .describe import NAME, tensor_type
from .terminal import Line, print_table, say

if TYPE_CHECKING:
    from .._listen import Client, Fault

HELP = {
    "why": "the finding",
    "ls [PATTERN]": "the names that show takes",
    "show NAME": "a piece of evidence, a weight, or a gradient: show fc.weight/grad",
    "rank N": "show tensors of this rank from now on",
    **{usage: prompt.HELP[usage] for usage in prompt.LOOKING},
    "skip": "drop this step's update, and go on",
    "continue": "apply the update as it is, and go on",
    "stop": "save the last good weights, and end the job",
    "quit": "leave the job held; so does Ctrl-C",
    "help": "this list; p, c and q are short for print, continue and quit",
}
_CONFIRMATIONS: dict[Decision, str] = {
    "skip": "The job skips this update, and goes on.",
    "continue": "The job goes on with this update.",
    "stop": "The job stops.",
}


class FaultPrompt:
    def __init__(self, portal: BlockingPortal, client: "Client", fault: "Fault") -> None:
        self._portal, self._client, self._fault = portal, client, fault
        self._rank = fault.finding.rank
        self._shown: prompt.Draft | None = None
        self._deadline = time.monotonic() + fault.status.seconds_left

    def time_left(self) -> str:
        return describe.time_left(self._deadline - time.monotonic())

    def announce(self) -> None:
        say()
        say(
            ("Held", "bold yellow"),
            f" {describe.held_ranks(self._fault.status)}, {self.time_left()}",
        )
        self._print_finding()
        say(("Type help, or: show NAME, skip, continue, stop, quit.", "dim"))

    def decide(self, decision: Decision) -> None:
        self._portal.call(self._fault.decide, decision)
        say(_CONFIRMATIONS[decision])

    def do(self, command: str, rest: str) -> None:
        if command == "help":
            print_table(["COMMAND", "DOES"], HELP.items())
        elif command == "why":
            self._print_finding()
        elif command == "ls":
            self._list(rest.strip("'\"") or "*")
        elif command == "show":
            self._show(rest)
        elif command == "rank":
            self._choose_rank(rest)
        elif self._shown is None:
            raise InvalidArgument(f"{command} needs a tensor: first type show NAME")
        else:
            self._shown.do(command, rest)

    def _print_finding(self) -> None:
        for line in self._fault.finding.lines():
            say(line)

    def _names(self) -> dict[str, str]:
        """Evidence, then weights and their gradients, each with its type."""
        finding = self._fault.finding
        exhibits = [finding.tensor, *finding.inputs, *finding.evidence, *finding.parameters]
        names = {item.name: tensor_type(item.dtype, item.shape) for item in exhibits if item}
        offered = partial(self._client.names, run=self._fault.status.run, rank=self._rank)
        for name in self._portal.call(offered):
            if name.kind == PARAMETER_KIND:
                for text in (name.name, gradient_of(primal_of(name.name))):
                    names.setdefault(text, tensor_type(name.dtype, name.shape))
        return names

    def _list(self, pattern: str) -> None:
        matches = matcher(pattern)
        rows: list[Line] = [
            [(name, NAME), kind] for name, kind in self._names().items() if matches(name)
        ]
        if not rows:
            raise NotFound(f"no evidence or weight matches {pattern!r}")
        print_table(["NAME", "TYPE"], rows)

    def _show(self, text: str) -> None:
        name = text
        if not name:
            raise InvalidArgument("show needs a name: ls lists them")
        if name[0] in "'\"":
            name = name.strip(name[0])
        self._shown = None
        try:
            event = self._portal.call(partial(self._fault.tensor, name, rank=self._rank))
        except NotFound as error:
            close = close_names(name, self._names().keys() - {name})
            error.add_note(f"Did you mean {' or '.join(map(repr, close))}?" if close else "Try ls.")
            raise
        self._shown = prompt.Draft(event, read_only="the job is held at a fault")
        say(
            (event.name, f"bold {NAME}"),
            f"  {tensor_type(event.dtype, event.shape)}, rank {event.rank}",
        )
        self._shown.stats()

    def _choose_rank(self, text: str) -> None:
        ranks = self._fault.status.ranks
        if not (text.isdecimal() and int(text) in ranks):
            raise InvalidArgument(f"rank takes one of those that are held: {describe.spans(ranks)}")
        self._rank, self._shown = int(text), None
