"""`export` and `import`."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from .._core.errors import InvalidArgument, NotFound
from .._core.selection import Selection
from .._core.wording import counted
from .matching import caution, no_match
from .options import (
    Json,
    MaxSize,
    Op,
    Pattern,
    Rank,
    Records,
    Request,
    Run,
    Slot,
    Steps,
    Token,
    Url,
    parse_path,
    path_option,
    whole,
)
from .sources import open_source
from .terminal import console, print_json, say

if TYPE_CHECKING:
    from .._store.export import Exported


def export(
    output: Annotated[
        Path,
        Argument(
            metavar="OUTPUT",
            parser=parse_path,
            help="The file to write; for tfdbg and tensorboard, a directory.",
        ),
    ],
    pattern: Pattern = "*",
    file_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="Values: npz, safetensors, tfdbg. Statistics: parquet, csv. "
            "Vitals: parquet, csv, tensorboard. Default: by OUTPUT's suffix.",
        ),
    ] = None,
    vitals: Annotated[bool, Option("--vitals", help="Write vitals, not tensors.")] = False,
    step: Steps = None,
    nonfinite: Annotated[
        bool, Option("--nonfinite", help="Only tensors with a NaN or an infinity.")
    ] = False,
    slot: Slot = None,
    op: Op = None,
    run: Run = None,
    rank: Rank = None,
    request: Request = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace OUTPUT if it exists.")] = False,
    record: Records = None,
    url: Url = None,
    token: Token = None,
    as_json: Json = False,
) -> None:
    """Write recorded values, statistics or vitals to a file."""
    from .._store.export import export as write
    from .._store.export import export_series

    if "*" in output.name:
        raise InvalidArgument(f"the file comes before the pattern: export out.npz {str(output)!r}")
    if str(output) in ("-", "/dev/stdout"):
        raise InvalidArgument("export writes a file, not standard output: name one")
    if os.path.lexists(output) and not overwrite:
        raise InvalidArgument(f"{output} exists: choose another path, or pass --overwrite")
    file_format = file_format and file_format.strip().lower().removeprefix(".")
    wanted = Selection(
        pattern, run=run, rank=rank, slot=slot, op=op, nonfinite=nonfinite, request=request
    ).at(step)
    if vitals or file_format == "tensorboard":
        if nonfinite or slot is not None or op is not None or request is not None:
            raise InvalidArgument(
                "--nonfinite, --slot, --op and --request choose among tensors, not vitals"
            )
        with open_source(record, url, token, everywhere=run is not None) as source:
            done = export_series(source, output, file_format, wanted, overwrite)
        _tell_exported(done, "value", as_json)
        return
    with open_source(record, url, token, everywhere=run is not None) as source:
        has_events = any(source.events(pattern, run=run, rank=rank, values=False, limit=1))
        if not has_events and source.vital_names(pattern, run=run, rank=rank):
            raise NotFound(f"no recorded tensor matches {pattern!r}, but vitals do: pass --vitals")
        if not source.names(pattern, run=run, rank=rank):
            raise no_match(pattern, source.names(), run, rank)
        everything = wanted == Selection(run=run)
        total = sum(info.events for info in source.runs() if run in (None, info.run))
        with _progress("Exporting", total if everything else None) as progress:
            done = write(source, output, file_format, wanted, overwrite, progress)
    _tell_exported(done, "tensor", as_json)


def _tell_exported(done: "Exported", noun: str, as_json: bool) -> None:
    _tell_left_out(done.left_out)
    if as_json:
        print_json(done)
    else:
        say(f"Wrote {counted(done.written, noun)} to {done.path} as {done.format}.")


def import_(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="PATH", parser=parse_path, help="tfdbg dump directories, .npy or .npz files."
        ),
    ],
    record: Annotated[Path, path_option("--record", "DIR", "The recording to add to, or to make.")],
    run: Annotated[
        str | None,
        Option("--run", metavar="RUN", help="The run's name. Default: that of the first path."),
    ] = None,
    rank: Annotated[int, whole("--rank", "The rank to file them under.")] = 0,
    step: Annotated[int | None, whole("--step", "The step to file them under.")] = None,
    max_size: MaxSize = None,
    as_json: Json = False,
) -> None:
    """Add tfdbg dumps, .npy and .npz files to a recording."""
    from .._store.imports import import_files

    with _progress("Importing", None) as progress:
        done = import_files(
            paths, record, run=run, rank=rank, step=step, max_bytes=max_size, progress=progress
        )
    _tell_left_out(done.left_out)
    if done.evicted:
        caution(
            f"the size cap evicted {counted(done.evicted, 'value')}; raise --max-size to keep them"
        )
    if as_json:
        print_json(done)
    else:
        say(f"Imported {counted(done.events, 'tensor')} into {record} as run {done.run!r}.")


def _tell_left_out(reasons: Mapping[str, int]) -> None:
    for reason, count in reasons.items():
        caution(f"left out {count:,}: {reason}")


@contextmanager
def _progress(what: str, total: int | None) -> Iterator[Callable[[int], None]]:
    from rich import progress

    screen = console(sys.stderr)
    columns = (
        what,
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        "tensors",
        progress.TimeElapsedColumn(),
    )
    with progress.Progress(
        *columns, console=screen, transient=True, disable=not screen.is_terminal
    ) as bar:
        task = bar.add_task(what, total=total)
        yield lambda done: bar.update(task, completed=done)
