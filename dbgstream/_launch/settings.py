"""What `run` and `attach` ask of a job."""

import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Self

from .._core.policies import Policy

VARIABLE = "DBGSTREAM_ATTACH"


@dataclass(frozen=True)
class Settings:
    """The options of one launch. They reach all its processes through the environment."""

    urls: tuple[str, ...]
    trap: bool = True
    on_fault: Policy = "continue"
    vitals: bool = True
    skip_spikes: bool = False
    mute: tuple[str, ...] = ()
    first_step: int = 0
    uncompile: bool = False
    compiled_watches: bool = False
    # This launch's own recording on this host, where a stopped job may save its weights.
    directory: str | None = None

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {key: tuple(fields.get(key, ())) for key in ("urls", "mute")})

    @classmethod
    def from_environment(cls) -> Self:
        return cls.from_json(os.environ[VARIABLE])
