"""`demo`: a real job and a real listener in one process, with a commentary."""

import math
import statistics
import tempfile
from typing import TYPE_CHECKING, Annotated

import anyio
import numpy as np
from typer import Option

from .._core.limits import MIB
from .._core.refs import label
from .._core.rules import Rule
from .._core.wording import counted
from . import detail
from .describe import BAD, NAME, EventLines, number, tensor_type
from .options import whole
from .serve import stop_signals
from .terminal import Part, say

if TYPE_CHECKING:
    from .._listen import Listener, Pause
    from .demo_model import Training

_STEP_SECONDS = 0.125


async def demo(
    web: Annotated[
        bool, Option("--web", help="Keep the job running, and debug it yourself in the browser.")
    ] = False,
    http_port: Annotated[
        int, whole("--http-port", "The port for the page. 0 picks a free one.", highest=65535)
    ] = 0,
) -> None:
    """Train a small network, catch its NaN and repair it."""
    # Not TMPDIR, which can be too long a path for a socket.
    with tempfile.TemporaryDirectory(prefix="dbgstream-demo-", dir="/tmp") as directory:
        socket = f"{directory}/listener.sock"
        await (_in_the_browser(socket, http_port) if web else _in_the_terminal(socket))


def _chapter(text: str, command: str = "") -> None:
    say()
    say((text, "bold"), (f"   ({command})" * bool(command), "dim"))


def _progress(training: "Training") -> Part:
    loss, accuracy = training.losses[-1], statistics.mean(training.accuracies[-5:])
    return f"step {len(training.losses) - 1}: loss {number(loss)}, accuracy {accuracy:.0%}"


async def _in_the_terminal(socket: str) -> None:
    from .._listen import Listener
    from .._publish import Publisher
    from .demo_model import BAD_EVERY, FIRST_BAD_STEP, Training

    say("A small network learns which points lie inside a circle. It has a bug.")
    _chapter("1. Training starts. Nothing is listening, and the job does not mind.")
    async with Publisher(f"unix://{socket}", run="demo", rank=0) as publisher:
        training = Training(publisher)
        for stop in (1, 11):
            await training.run_until(stop)
            say(_progress(training))

        _chapter("2. A listener starts late, and the job finds it.", "dbgstream serve")
        async with Listener(port=None, socket=socket) as listener:
            await publisher.ready()
            await training.run_until(21)
            await publisher.flush()
            offered, sent = len(await listener.names()), publisher.counters().sent
            say(_progress(training))
            say(f"It offers {offered} tensors. Every gate is closed, so {sent} were sent.")

            _chapter("3. A gate opens in mid-run.", "dbgstream tail layer2/sigmoid --every 5")
            lines = EventLines()
            async with listener.subscribe("layer2/sigmoid", mode="stats", every=5) as events:
                await training.run_until(FIRST_BAD_STEP)
                await publisher.flush()
                for _ in range(publisher.counters().sent - sent):
                    say(*lines(await anext(events))[-1])

            _chapter("4. The run pauses on the first NaN.", "dbgstream break '*' --when nan")
            async with (
                anyio.create_task_group() as tasks,
                listener.breakpoints("*", when="nan") as pauses,
            ):
                tasks.start_soon(training.step)
                await _repair(listener, await anext(pauses))
            say(_progress(training))

            _chapter("6. The run finishes.")
            await training.run_until(FIRST_BAD_STEP + BAD_EVERY)
            await publisher.flush()
            say(_progress(training))
            bad = sum(not math.isfinite(loss) for loss in training.losses)
            say(f"Steps lost to a NaN: {bad}. Tensors dropped: {publisher.counters().dropped}.")
    say()
    say("Try it yourself in the browser with ", ("dbgstream demo --web", "bold"), ",")
    say("or on your own training script with ", ("dbgstream run train.py", "bold"), ".")


async def _repair(listener: "Listener", pause: "Pause") -> None:
    event = pause.event
    assert event.value is not None and event.stats is not None
    (name,) = await listener.names(event.name)
    say(
        (f"Paused at step {event.step}", "bold yellow"),
        " on ",
        (label(event), NAME),
        f"  {tensor_type(event.dtype, event.shape)} = {name.kind}({', '.join(name.inputs)})",
    )
    detail.print_nonfinite(event.value, event.stats)
    say("One wild input made exp(x) overflow, and inf / inf is NaN.")
    _chapter("5. The value is replaced, and the job goes on.", "fix 1, continue")
    await pause.resume(value=np.nan_to_num(event.value, nan=1))
    say(f"Replaced {counted(event.stats.nan, 'NaN')} with 1, the sigmoid of a large number.")


async def _in_the_browser(socket: str, http_port: int) -> None:
    from .._listen import Listener
    from .._publish import Publisher
    from .._web import serve_page
    from .demo_model import BAD_EVERY, FIRST_BAD_STEP, Training

    url, head_start = f"unix://{socket}", FIRST_BAD_STEP + 20
    listener = Listener(port=None, socket=socket, history=256 * MIB, rules=[Rule("*", "values")])
    with stop_signals() as stop:
        async with listener, serve_page(listener, port=http_port) as link:
            # The same network with a sound sigmoid, to compare with.
            async with Publisher(url, run="reference", rank=0) as publisher:
                await publisher.ready()
                await Training(publisher, stable=True).run_until(head_start)
            async with (
                Publisher(url, run="demo", rank=0) as publisher,
                anyio.create_task_group() as tasks,
            ):
                await publisher.ready()
                training = Training(publisher)
                await training.run_until(head_start)
                await publisher.flush()
                say("Page at ", (link, "bold"))
                say()
                say(f"A small network is training, and every {BAD_EVERY} steps its loss is NaN.")
                say("Open the page, see where the NaN is born, pause there, edit it and continue.")
                say(f"Commands work on it too: dbgstream why --url {url}")
                say("The job keeps running until you press Ctrl-C.")
                say()
                tasks.start_soon(_keep_training, training)
                await stop.wait()
                tasks.cancel_scope.cancel()


async def _keep_training(training: "Training") -> None:
    from .demo_model import BAD_EVERY, FIRST_BAD_STEP

    reported = ""
    while True:
        await anyio.sleep(_STEP_SECONDS)
        step = len(training.losses)
        is_updated = await training.step()
        if is_updated:
            if step % BAD_EVERY == FIRST_BAD_STEP:
                say(_progress(training), (": your edit saved this step.", "bold green"))
                reported = ""
            continue
        loss = training.losses[-1]
        fault = f"the loss is {'NaN' if math.isnan(loss) else 'infinite'}"
        if math.isfinite(loss):
            fault = "the loss is finite but a gradient is not"
        if fault != reported:  # once, so that the link stays on the screen
            say((f"step {step}: {fault}, so the update is skipped.", BAD))
            reported = fault
