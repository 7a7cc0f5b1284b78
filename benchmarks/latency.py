"""From a rule to its first tensor, and how long a pause that is resumed at once holds the job."""

import asyncio
import time

import dbgstream

from .harness import figure
from .jobs import running

ROUNDS = 60
LOADS = {"idle": None, "256 B tensors streaming": 256, "1 MiB tensors streaming": 1 << 20}


async def rule_to_tensor(listener):
    async with listener.subscribe("probe") as events:
        start = time.perf_counter()
        watching = asyncio.create_task(listener.watch("probe", mode="values"))
        await anext(events)
        elapsed = time.perf_counter() - start
    await listener.unwatch(await watching)
    await asyncio.sleep(0.03)  # what the rule let through must not count for the next one
    return elapsed * 1e3


async def pauses(listener):
    """As the job measures it: each probe holds the time that the one before it took."""
    waits = []
    async with listener.breakpoints("probe") as breakpoints:
        async for pause in breakpoints:
            waits.append(float(pause.event.value) * 1e3)
            await pause.resume()
            if len(waits) > 3 * ROUNDS:
                return waits[1:]


async def measure(face, load, size):
    rules = [dbgstream.Rule("bulk", "values")] if size else []
    async with dbgstream.Listener(port=0, rules=rules) as listener:
        with running(f"{face}_loop", listener.url, size or 0):
            await rule_to_tensor(listener)
            times = [await rule_to_tensor(listener) for _ in range(ROUNDS)]
            figure(f"rule to tensor, {face}, {load}", times, "ms", at_most=5)
            figure(f"pause to resume, {face}, {load}", await pauses(listener), "ms", at_most=5)


def main():
    for face in ("async", "blocking"):
        for load, size in LOADS.items():
            asyncio.run(measure(face, load, size))


if __name__ == "__main__":
    main()
