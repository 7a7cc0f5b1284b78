"""Ten times the job should cost ten times as much, and a listener's memory should stay flat."""

import asyncio
import resource
import sys
from functools import partial
from statistics import median

import dbgstream

from .harness import figure, interleave, ratio
from .jobs import running

MIB = 1 << 20


async def drain(events):
    async for _ in events:
        pass


async def measure(rules, *requests):
    """The job's seconds for each request, and this process's peak MiB after it."""
    results = []
    rules = [dbgstream.Rule(f"block{n}/*", "values") for n in range(rules - 1)]
    async with dbgstream.Listener(
        port=0, rules=[*rules, dbgstream.Rule("*", "values")]
    ) as listener:
        async with listener.subscribe("*", on_full="wait", max_bytes=8 * MIB) as events:
            draining = asyncio.create_task(drain(events))
            with running("on_request", listener.url) as job:
                for request in requests:
                    print(*request, file=job.stdin, flush=True)
                    seconds = float(await asyncio.to_thread(job.stdout.readline))
                    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                    results.append((seconds, peak / (MIB if sys.platform == "darwin" else 1024)))
        await draining
    return results


def cost(rules, publishers, names, count, size):
    """Microseconds a tensor."""
    ((seconds, _),) = asyncio.run(measure(rules, (publishers, names, count, size)))
    return seconds / (publishers * count) * 1e6


def main():
    # The first million fills the buffers, which are bounded but not small.
    (_, early), (_, late) = asyncio.run(measure(1, *[(1, 10, 10**6, 256)] * 2))
    figure(
        "listener's peak memory, growth in its second million events",
        [late - early],
        "MiB",
        detail=f"from {early:.0f} MiB",
    )
    # Rules, publishers, names, tensors from each, bytes a tensor; and how much more is sent.
    pairs = {
        "100,000 names / 10,000": ((1, 1, 10**5, 10**5, 256), (1, 1, 10**4, 10**4, 256), 1),
        "1,000 rules / 100": ((1000, 1, 5000, 5000, 256), (100, 1, 5000, 5000, 256), 1),
        "100 publishers / 10": ((1, 100, 10, 1000, 256), (1, 10, 10, 1000, 256), 1),
        "160 MiB tensors / 16 MiB": ((1, 1, 1, 4, 160 * MIB), (1, 1, 1, 4, 16 * MIB), 10),
    }
    for title, (large, small, factor) in pairs.items():
        costs = interleave({"large": partial(cost, *large), "small": partial(cost, *small)}, 3)
        detail = " against ".join(f"{median(costs[k]):,.1f} us" for k in ("large", "small"))
        scaled = [value * factor for value in costs["small"]]
        unit = "byte" if factor > 1 else "tensor"
        ratio(f"cost a {unit}, {title}", costs["large"], scaled, detail=f"{detail} a tensor")


if __name__ == "__main__":
    main()
