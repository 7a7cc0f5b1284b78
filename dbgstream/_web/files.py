"""The page's own files. They are read once, so an upgrade under a running job changes no page."""

from functools import cache
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from .._core.errors import NotFound

_STATIC = Path(__file__).with_name("static")
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}


@cache
def contents() -> dict[str, bytes]:
    paths = (path for path in _STATIC.rglob("*") if path.suffix in _TYPES)
    return {path.relative_to(_STATIC).as_posix(): path.read_bytes() for path in paths}


def file(name: str, status: int = 200) -> Response:
    if name not in contents():
        raise NotFound(f"the page has no file {name!r}")
    return Response(contents()[name], status, media_type=_TYPES[Path(name).suffix])


async def static(request: Request) -> Response:
    return file(request.path_params["name"])
