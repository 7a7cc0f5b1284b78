"""`break`: hold a job at a tensor, with a prompt.

The prompt has the main thread, so that Ctrl-C and line editing work as they do in Python's own.
The connection lives on a second thread, and the rule with it: however we leave, the job goes on.
"""

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Annotated

import typer
from anyio.from_thread import BlockingPortal, start_blocking_portal

from .._core.errors import Error, PauseEnded, Unavailable
from .._core.refs import label
from .._core.rules import Rule, rule_fields
from . import describe, prompt
from .describe import NAME, limits_of, tensor_type
from .exits import Code, complain
from .matching import caution, check_matches, relay_notices
from .options import Every, Op, Pattern, Rank, Run, Slot, Token, Url, When, whole
from .sources import connect, entered
from .terminal import say

if TYPE_CHECKING:
    from .._listen import Breakpoints, Client, Pause

_PROMPT = "(dbgstream) "


def break_(
    pattern: Pattern,
    when: When = None,
    every: Every = None,
    slot: Slot = None,
    op: Op = None,
    run: Run = None,
    rank: Rank = None,
    count: Annotated[
        int | None, whole("--count", "Leave after N pauses.", lowest=1, short="-n")
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Pause jobs at a tensor, to inspect and edit it."""
    rule = Rule(pattern, "break", when, every, slot, op, run, rank)
    filters = {name: value for name, value in rule_fields(rule).items() if name != "mode"}
    code = Code.OK
    with (
        _keyboard() if sys.stdin.isatty() else _piped(),
        start_blocking_portal() as portal,
        entered(portal, connect(url, token)) as client,
        entered(portal, client.breakpoints(**filters)) as pauses,
    ):
        session = _Session(portal, client, pauses)
        try:
            portal.call(check_matches, client, rule)
            session.run(rule, count)
        except KeyboardInterrupt:
            say()
            code = Code.INTERRUPTED
    say(
        "Removed the breakpoint and released what it held",
        "; your edit was not sent." if session.unsent else ".",
    )
    raise typer.Exit(code)


@contextmanager
def _piped() -> Iterator[None]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="replace", newline=None)
    yield


@contextmanager
def _keyboard() -> Iterator[None]:
    with suppress(ImportError):  # some builds of Python have no readline
        import readline

        def complete(text: str, position: int) -> str | None:
            return [*(c for c in prompt.COMMANDS if c.startswith(text)), None][position]

        readline.set_completer(complete)
        readline.parse_and_bind("tab: complete")
    # Python's readline misses a Ctrl-C that lands just as it prints the prompt, until some other
    # signal interrupts its wait. The job would stay held.
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


class _Session:
    def __init__(self, portal: BlockingPortal, client: "Client", pauses: "Breakpoints") -> None:
        self._portal = portal
        self._client = client
        self._pauses = pauses
        self._draft: prompt.Draft | None = None
        self._notices: set[str] = set()

    @property
    def unsent(self) -> bool:
        return self._draft is not None and self._draft.edited is not None

    def run(self, rule: Rule, count: int | None) -> None:
        only = limits_of(rule)
        seen, command = 0, ""
        while command == "step" or (command != "quit" and (count is None or seen < count)):
            if command != "step":
                say(
                    "Waiting for ",
                    (rule.pattern, NAME),
                    f" ({only})" * bool(only),
                    ". Ctrl-C leaves.",
                )
            pause = self._next_pause(rule)
            self._draft = prompt.Draft(pause.event, pause.read_only)
            self._announce(pause)
            self._draft.stats()
            if not seen:
                edits = "fix, set, " if pause.editable else ""
                say((f"Type help, or: print, where, {edits}step, continue, quit.", "dim"))
            command = self._converse(pause, self._draft)
            seen += 1

    def _next_pause(self, rule: Rule) -> "Pause":
        async def wait() -> "Pause":
            async for pause in self._pauses:
                return pause
            raise Unavailable("the listener has closed, or this breakpoint's rule was removed")

        waiting = self._portal.start_task_soon(wait)
        relay = self._portal.start_task_soon(relay_notices, self._client, rule, self._notices)
        try:
            return waiting.result()
        finally:
            waiting.cancel()
            if not relay.cancel():
                with suppress(Unavailable):  # the wait reports that
                    relay.result()

    def _announce(self, pause: "Pause") -> None:
        event = pause.event
        loop = f", iteration {event.iteration}" if event.iteration else ""
        say()
        say(
            ("Paused", "bold yellow"),
            f" {describe.job(event)}, step {event.step}{loop}, at ",
            (label(event), f"bold {NAME}"),
            f"  {tensor_type(event.dtype, event.shape)}",
        )
        for other in self._portal.call(self._client.status).pauses:
            if other.id != pause.id:
                say((f"Also held: {describe.job(other)}, at {other.name}", "yellow"))

    def _converse(self, pause: "Pause", draft: prompt.Draft) -> str:
        """Takes commands until one lets the job go on, and returns that one."""
        while True:
            try:
                line = self._read_line(pause)
                if pause.ended:
                    raise PauseEnded
                if not line.strip():
                    continue
                command, rest = prompt.split(line)
                if command == "quit":
                    return command
                if command not in ("step", "continue"):
                    draft.do(command, rest)
                    continue
                go_on = pause.step if command == "step" else pause.resume
                if not self._portal.call(go_on, draft.edited):
                    caution("your value was sent, but the job has not confirmed that it took it")
                elif self.unsent:
                    say("The job goes on with your value.")
                self._draft = None
                return command
            except EOFError:
                say()
                return "quit"
            except PauseEnded as error:
                if self.unsent:
                    reason = f": {error}" if error.args else ""
                    caution(f"the job had already gone on, without your edit{reason}")
                self._draft = None
                return "quit" if line.strip() in ("q", "quit") else "continue"
            except (BrokenPipeError, Unavailable):
                raise
            except (Error, OSError) as error:
                complain(error)
                # The rest of a script would otherwise go on as if its edit had worked.
                if not sys.stdin.isatty():
                    raise typer.Exit(Code.USAGE) from None

    def _read_line(self, pause: "Pause") -> str:
        async def tell_of_end() -> None:
            await pause.wait_ended()
            say()
            caution(
                "this pause has ended: it timed out, another client resumed it, "
                "or the job or the listener left. Press Enter."
            )

        watcher = self._portal.start_task_soon(tell_of_end)
        try:
            line = input(_PROMPT)
        finally:
            if not watcher.cancel():
                watcher.result()
        if not sys.stdin.isatty():
            say(line)
        return line
