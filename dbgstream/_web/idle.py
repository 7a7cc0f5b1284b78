"""Which rules can do nothing, and why."""

from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response

from .._core.events import EVIDENCE, Name
from .._core.patterns import matcher
from .._core.rules import ActiveRule, selects_job, selects_output
from .._listen.listener import Listener, jobs_of
from .exchange import Workers

# Those that the page lists.
_MOST_RULES = 200


async def idle_rules(listener: Listener, workers: Workers, request: Request) -> Response:
    rules = (await listener.status()).rules[-_MOST_RULES:]
    jobs = [(job.status(), list(job.names.values())) for job in jobs_of(listener)]

    def work() -> dict[int, str]:
        reasons = {}
        for rule in rules:
            offers = [
                names
                for job, names in jobs
                if job.connected and selects_job(rule, job.run, job.rank)
            ]
            if reason := _why_idle(rule, offers):
                reasons[rule.id] = reason
        return reasons

    return await workers.answer(request, work)


def _why_idle(rule: ActiveRule, offers: Sequence[Sequence[Name]]) -> str | None:
    if not offers:
        return "No connected job is under this rule."
    reason, matches = "No tensor that the job has offered matches it.", matcher(rule.pattern)
    for name in (name for names in offers for name in names if matches(name.name)):
        if name.op != EVIDENCE and selects_output(rule, name):
            if not name.unavailable:
                return None
            reason = f"{name.name} cannot come: {name.unavailable}."
    return reason
