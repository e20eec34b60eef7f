"""The commands that need the home's keys: `ingest`, `bundle` and `checkpoint`."""

import signal
import sys
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click

from tallystick.cli.options import (
    home_option,
    json_option,
    open_log,
    run_argument,
    withhold_option,
    workers_option,
)
from tallystick.cli.terminal import complain, emit, emit_json, progress_bar, say

if TYPE_CHECKING:
    from tallystick.log.ingest import Rejection


@click.command()
@click.argument(
    "files", nargs=-1, required=True, metavar="FILE...", help="JSON or JSON Lines, gzipped or not; - is standard input."
)
@workers_option
@home_option
@json_option
def ingest(files: tuple[str, ...], workers: int | None, home: Path | None, as_json: bool) -> None:
    """Add events, receipts and bundles to the log. Sending a record again changes nothing."""
    from tallystick.files import Source, open_source, require_readable
    from tallystick.log.ingest import Ingested
    from tallystick.log.pipes import PipeReader, is_pipe

    def report(rejection: "Rejection") -> None:
        for finding in rejection.findings:
            complain(f"{rejection.file}:{rejection.line}: {finding}")

    def total() -> int | None:
        paths = list(map(Path, files))
        return sum(path.stat().st_size for path in paths) if all(map(Path.is_file, paths)) else None

    sources: list[Source] = [sys.stdin.buffer if name == "-" else name for name in files]
    result, stop_signal = Ingested(), None
    with open_log(home) as log, progress_bar("Ingesting", total) as progress:
        require_readable(sources)
        ingest_sources = partial(log.ingest, workers=workers, progress=progress, on_rejection=report)
        for are_pipes, group in groupby(sources, is_pipe):
            if not are_pipes:  # A file can be read again, so a signal ends the command at once.
                result.merge(ingest_sources(*group))
                continue
            for source in group:
                with open_source(source) as stream, PipeReader(stream).stop_on_signal() as reader:
                    result.merge(ingest_sources(reader))
                if stop_signal := reader.stop_signal:
                    break
            if stop_signal:
                break
    if stop_signal:
        _exit_by_signal(stop_signal)
    if as_json:
        emit_json(result.to_json())
    else:
        say(f"{result.accepted:,} accepted, {result.duplicate:,} duplicate, {result.rejected:,} rejected.")
    raise SystemExit(1 if result.rejected else 0)


def _exit_by_signal(number: int) -> NoReturn:
    if number == signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)
    raise SystemExit(128 + number)  # As for Ctrl-C in any command. PID 1 also gets here, since it cannot be killed.


@click.command()
@run_argument
@withhold_option
@click.option("--withhold-all", is_flag=True, help="Leave out the signed documents too. It then proves no effect.")
@home_option
@json_option
def bundle(run: str, withhold: bool, withhold_all: bool, home: Path | None, as_json: bool) -> None:
    """Print a run as a signed TraceBundle, which anyone can verify offline."""
    with open_log(home) as log:
        emit_json(log.bundle(run, withhold="all" if withhold_all else withhold))


@click.command()
@home_option
@json_option
def checkpoint(home: Path | None, as_json: bool) -> None:
    """Print the log's signed checkpoint. Give it to someone else: it holds you to the history so far."""
    with open_log(home) as log:
        note = log.checkpoint()
    if as_json:
        origin, size, root, *_ = note.split("\n")
        emit_json({"origin": origin, "size": int(size), "root": root, "note": note})
    else:
        emit(note.encode())
