"""`break`: a prompt at a paused tensor, or at a fault that holds a job.

The prompt has the main thread, so that Ctrl-C and line editing work as they do in Python's own.
The connection lives on a second thread, and the rule with it: however we leave, a paused job goes
on. One that is held at a fault stays held.
"""

import io
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, TypeVar

import anyio
import typer
from anyio.from_thread import BlockingPortal, start_blocking_portal

from .._core.errors import Error, InvalidArgument, PauseEnded, Unavailable, Unsupported
from .._core.events import TensorEvent
from .._core.policies import DECISIONS
from .._core.refs import label
from .._core.rules import Rule, rule_fields
from .._wire.tasks import race
from . import describe, fault_prompt, prompt
from .describe import NAME, tensor_type
from .exits import Code, complain
from .fault_prompt import FaultPrompt
from .matching import caution, check_matches, relay_notices, tell_notices
from .options import Every, Op, Rank, Request, Run, Slot, Token, Url, When, whole
from .sources import connect, entered
from .terminal import print_table, say

if TYPE_CHECKING:
    from .._listen import Breakpoints, Client, Fault, Pause

T = TypeVar("T")
_EDITED_STEP_SECONDS = 10
_PROMPT = "(dbgstream) "


def break_(
    pattern: Annotated[
        str | None,
        typer.Argument(
            metavar="[PATTERN]",
            help="Tensor names, where * matches any text. Without it, wait for a fault.",
        ),
    ] = None,
    when: When = None,
    every: Every = None,
    slot: Slot = None,
    op: Op = None,
    run: Run = None,
    rank: Rank = None,
    request: Request = None,
    count: Annotated[
        int | None, whole("--count", "Leave after N pauses or faults.", lowest=1, short="-n")
    ] = None,
    url: Url = None,
    token: Token = None,
) -> None:
    """Pause jobs at a tensor, to inspect and edit it; or decide at a fault."""
    if pattern is None and request is not None:
        pattern = "*"
    if pattern is None and (when, every, slot, op, rank) != (None,) * 5:
        raise InvalidArgument(
            "--when, --every, --slot, --op and --rank need a pattern, such as '*'. "
            "Without one, break waits for a fault that holds a job"
        )
    rule = None
    if pattern is not None:
        rule = Rule(pattern.strip(), "break", when, every, slot, op, run, rank, request)
    code = Code.OK
    with ExitStack() as stack:
        stack.enter_context(_keyboard() if sys.stdin.isatty() else _piped())
        portal = stack.enter_context(start_blocking_portal())
        client = stack.enter_context(entered(portal, connect(url, token)))
        session = _Session(portal, client)
        try:
            if rule is None:
                session.wait_for_faults(run, count)
            else:
                filters = rule_fields(rule)
                del filters["mode"]
                with entered(portal, client.breakpoints(**filters)) as pauses:
                    portal.call(check_matches, client, rule)
                    last_command = session.wait_for_pauses(pauses, rule, count)
                if last_command == "continue":  # only now, or the job could pause again meanwhile
                    session.wait(partial(session.follow_edited_step, rule))
        except KeyboardInterrupt:
            say()
            code = Code.INTERRUPTED
    if rule:
        say(
            "Removed the breakpoint and released what it held",
            "; your edit was not sent." if session.unsent else ".",
        )
    if session.undecided:
        say(f"The job is still held at its fault, with {session.undecided.time_left()}.")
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
            commands = prompt.commands(prompt.HELP | fault_prompt.HELP)
            return [*(c for c in commands if c.startswith(text)), None][position]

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
    def __init__(self, portal: BlockingPortal, client: "Client") -> None:
        self._portal = portal
        self._client = client
        self._draft: prompt.Draft | None = None
        self.undecided: FaultPrompt | None = None
        self._notices: set[str] = set()
        self._last_edit: TensorEvent | None = None

    @property
    def unsent(self) -> bool:
        return self._draft is not None and self._draft.edited is not None

    def wait_for_faults(self, run: str | None, count: int | None) -> None:
        jobs = [
            job
            for job in self._portal.call(self._client.status).jobs
            if job.connected and run in (None, job.run)
        ]
        if jobs and not any(job.trap == "pause" for job in jobs):
            caution("no job is set to wait at a fault: `dbgstream trap --on-fault pause` does that")
        seen, command = 0, ""
        while command not in ("quit", "stop") and (count is None or seen < count):
            say("Waiting for a fault. Ctrl-C leaves.")
            command = self._attend_fault(self.wait(partial(self._next_fault, run)))
            seen += 1

    def wait_for_pauses(self, pauses: "Breakpoints", rule: Rule, count: int | None) -> str:
        """Returns the last command."""
        from .._listen import Fault

        seen, command = 0, ""
        while command == "step" or (
            command not in ("quit", "stop") and (count is None or seen < count)
        ):
            if command != "step":
                say("Waiting for ", *describe.rule_line(rule), ". Ctrl-C leaves.")
            reached = self.wait(partial(self._next_stop, pauses, rule))
            if isinstance(reached, Fault):
                command = self._attend_fault(reached)
            else:
                command = self._attend_pause(reached, is_first=not seen)
                seen += 1
        return command

    async def follow_edited_step(self, rule: Rule) -> None:
        """Looks out for the trap's word on the last edit, until that step is over or held."""
        edit = self._last_edit
        with anyio.move_on_after(_EDITED_STEP_SECONDS), suppress(Unavailable):
            while edit:
                status = await self._client.status()
                is_held = any(edit.publisher in fault.publishers for fault in status.faults)
                is_over = is_held or not any(
                    job.publisher == edit.publisher
                    and job.trap
                    and job.connected
                    and job.step <= edit.step
                    for job in status.jobs
                )
                await anyio.sleep(0.1)  # a finding travels apart from the step's number
                await tell_notices(self._client, rule, self._notices)
                if is_over:
                    return

    def wait(self, wait: Callable[[], Awaitable[T]]) -> T:
        """Ctrl-C ends it."""
        waiting = self._portal.start_task_soon(wait)
        try:
            return waiting.result()
        finally:
            waiting.cancel()

    async def _next_stop(self, pauses: "Breakpoints", rule: Rule) -> "Pause | Fault":
        """The next pause, or the fault that holds the job in the step that we have edited."""
        reached: list[Pause | Fault] = []

        async def take_pause() -> None:
            reached.append(await _next_pause(pauses))

        async def take_fault() -> None:
            if self._last_edit:
                with suppress(Unsupported, Unavailable):  # an old listener, or one that has left
                    reached.append(
                        await self._next_fault(self._last_edit.run, self._last_edit.step)
                    )
                    return
            await anyio.sleep_forever()

        async def relay() -> None:
            await self.follow_edited_step(rule)
            await relay_notices(self._client, rule, self._notices)
            await anyio.sleep_forever()

        await race(take_pause, take_fault, relay)
        await tell_notices(self._client, rule, self._notices)
        return reached[0]

    async def _next_fault(self, run: str | None, step: int | None = None) -> "Fault":
        async with aclosing(self._client.faults(run=run)) as faults:
            async for fault in faults:
                if step in (None, fault.status.step):
                    return fault
        raise Unavailable("the listener has closed")

    def _attend_pause(self, pause: "Pause", is_first: bool) -> str:
        event = pause.event
        self._draft = prompt.Draft(event, pause.read_only)
        loop = f", iteration {event.iteration}" if event.iteration else ""
        say()
        say(
            ("Paused", "bold yellow"),
            f" {describe.job(event)}, {describe.moment(event)}{loop}, at ",
            (label(event), f"bold {NAME}"),
            f"  {tensor_type(event.dtype, event.shape)}",
        )
        for other in self._portal.call(self._client.status).pauses:
            if other.id != pause.id:
                request = f", request {other.request!r}" if other.request else ""
                say((f"Also held: {describe.job(other)}{request}, at {other.name}", "yellow"))
        self._draft.stats()
        if is_first:
            edits = "fix, set, " if pause.editable else ""
            skip = "skip, " if pause.can_skip else ""
            say((f"Type help, or: print, where, {edits}step, continue, {skip}quit.", "dim"))
        return _converse(partial(self._take_pause_command, pause, self._draft))

    def _take_pause_command(self, pause: "Pause", draft: prompt.Draft) -> str | None:
        """Returns a command that has let the job go on, or leaves."""
        line = self._read_line(partial(_pause_ending, pause))
        try:
            if pause.ended:
                raise PauseEnded
            if not line.strip():
                return None
            command, rest = prompt.split(line, prompt.HELP)
            if command == "quit":
                return command
            if command == "help":
                print_table(["COMMAND", "DOES"], _offered(pause))
                return None
            if command == "skip":
                self._portal.call(pause.skip)
                say("The job goes on, and drops this step's update.")
            elif command in ("step", "continue"):
                self._resume(pause.step if command == "step" else pause.resume, pause, draft)
            else:
                draft.do(command, rest)
                return None
        except PauseEnded as error:
            command = "quit" if line.strip() in ("q", "quit") else "continue"
            if self.unsent:
                reason = f": {error}" if error.args else ""
                caution(f"the job had already gone on, without your edit{reason}")
            elif line.strip().lower() == "skip":
                caution("the job had already gone on, and has not confirmed the skip")
        self._draft = None
        return command

    def _resume(
        self, go_on: Callable[[object], Awaitable[bool]], pause: "Pause", draft: prompt.Draft
    ) -> None:
        is_confirmed = self._portal.call(go_on, draft.edited)
        if draft.edited is None:
            return
        self._last_edit = pause.event
        if is_confirmed:
            say("The job goes on with your value.")
        else:
            caution("your value was sent, but the job has not confirmed that it took it")

    def _attend_fault(self, fault: "Fault") -> str:
        self.undecided = FaultPrompt(self._portal, self._client, fault)
        self.undecided.announce()
        return _converse(partial(self._take_fault_command, fault, self.undecided))

    def _take_fault_command(self, fault: "Fault", at: FaultPrompt) -> str | None:
        line = self._read_line(partial(_fault_ending, fault))
        try:
            if fault.ended:
                self.undecided = None
                return "quit" if line.strip() in ("q", "quit") else "continue"
            if not line.strip():
                return None
            command, rest = prompt.split(line, fault_prompt.HELP)
            if command == "quit":
                return command
            if command not in DECISIONS:
                at.do(command, rest)
                return None
            at.decide(command)
        except PauseEnded as error:
            caution(str(error))
            command = "continue"
        self.undecided = None
        return command

    def _read_line(self, ending: Callable[[], Awaitable[str]]) -> str:
        """`ending` returns once the job has gone on without us, with the words for it."""

        async def tell_of_end() -> None:
            text = await ending()
            say()
            caution(f"{text}. Press Enter.")

        watcher = self._portal.start_task_soon(tell_of_end)
        try:
            line = input(_PROMPT)
        finally:
            if not watcher.cancel():
                watcher.result()
        if not sys.stdin.isatty():
            say(line)
        return line


def _converse(take_command: Callable[[], str | None]) -> str:
    """Takes commands until one lets the job go on, and returns that one."""
    while True:
        try:
            command = take_command()
        except EOFError:
            say()
            return "quit"
        except (BrokenPipeError, Unavailable):
            raise
        except (Error, OSError) as error:
            complain(error)
            # The rest of a script would otherwise go on as if its edit had worked.
            if not sys.stdin.isatty():
                raise typer.Exit(Code.USAGE) from None
        else:
            if command:
                return command


def _offered(pause: "Pause") -> list[tuple[str, str]]:
    hidden = [] if pause.editable else ["set", "fix", "undo"]
    hidden += [] if pause.can_skip else ["skip"]
    return [(usage, text) for usage, text in prompt.HELP.items() if usage.split()[0] not in hidden]


async def _next_pause(pauses: "Breakpoints") -> "Pause":
    async for pause in pauses:
        return pause
    raise Unavailable("the listener has closed, or this breakpoint's rule was removed")


async def _pause_ending(pause: "Pause") -> str:
    await pause.wait_ended()
    return (
        "this pause has ended: it timed out, another client resumed it, "
        "or the job or the listener left"
    )


async def _fault_ending(fault: "Fault") -> str:
    try:
        decision = await fault.wait_ended()
    except (Unavailable, PauseEnded):
        return "the listener has left or restarted, and the job may still be held"
    if decision is None:
        return "the job has ended or lost its connection, without a decision"
    return (
        f"the job is no longer held: its time ran out or someone else chose, and it was {decision}"
    )
