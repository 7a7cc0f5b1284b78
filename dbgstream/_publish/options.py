"""A publisher's arguments, checked once."""

import os
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from ssl import SSLContext
from typing import Literal

from .._core.errors import InvalidArgument
from .._core.events import check_choice, check_index, check_seconds, check_text
from .._wire.addresses import Address, default_url, parse_url

Urls = str | Sequence[str] | None
OnFull = Literal["drop", "wait"]
Protocol = Literal["auto", "native", "tfdbg"]


@dataclass(frozen=True)
class Options:
    run: str
    rank: int
    launch: str
    connect_timeout: float
    close_timeout: float
    break_timeout: float
    max_bytes: int
    on_full: OnFull
    protocol: Protocol
    token: str | None = field(repr=False)
    ssl: SSLContext | None
    shared_memory: bool
    max_file_bytes: int
    max_paused_requests: int
    publisher: str = field(default_factory=lambda: uuid.uuid4().hex)
    pid: int = field(default_factory=os.getpid)

    def __post_init__(self) -> None:
        check_text("run", self.run)
        check_text("launch", self.launch)
        object.__setattr__(self, "rank", check_index("rank", self.rank))
        for name in ("connect_timeout", "close_timeout", "break_timeout"):
            check_seconds(name, getattr(self, name))
        for name in ("max_bytes", "max_file_bytes"):
            check_index(name, getattr(self, name), 1, 63)
        check_index("max_paused_requests", self.max_paused_requests)
        check_choice("on_full", self.on_full, ("drop", "wait"))
        check_choice("protocol", self.protocol, ("auto", "native", "tfdbg"))


def parse_urls(urls: Urls) -> list[Address]:
    if urls is None:
        urls = default_url().split(",")
    elif isinstance(urls, str):
        urls = [urls]
    elif not isinstance(urls, list | tuple):
        raise InvalidArgument(f"urls must be a URL or a list of them, not {type(urls).__name__}")
    return list(dict.fromkeys(map(parse_url, urls)))
