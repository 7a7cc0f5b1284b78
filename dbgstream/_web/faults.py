"""Routes about jobs that the trap holds at a fault."""

from starlette.requests import Request
from starlette.responses import Response

from .._listen.listener import Listener, fault_of
from .exchange import answer, read_object


class FaultRoutes:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    async def describe(self, request: Request) -> Response:
        finding = (await fault_of(self._listener, request.path_params["id"])).finding
        return answer({"finding": finding.to_json(), "report": finding.lines()})

    async def decide(self, request: Request) -> Response:
        arguments = await read_object(request, ["decision"])
        fault = await fault_of(self._listener, request.path_params["id"])
        await fault.decide(arguments.get("decision", ""))
        return answer({})

    async def set_policy(self, request: Request) -> Response:
        arguments = await read_object(request, ["run", "on_fault"])
        return answer(await self._listener.set_trap(**arguments))
