"""Every order that was carried out, kept outside the database so that a restore can repeat it. It names no person."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from tallystick.evidence.retention import Order
from tallystick.home import explained, private, sync, sync_descriptor


class Listed(NamedTuple):
    orders: list[Order]
    damaged: list[str]
    """The lines that hold no order."""


def note(file: Path, orders: Sequence[Order]) -> None:
    """Before they are carried out. The caller holds the log's write lock."""
    if orders:
        with explained(file), open(file, "a+b", opener=private) as lines:
            _end_the_last_line(lines)
            lines.writelines(line + b"\n" for line in lines_of(orders))
            lines.flush()
            sync_descriptor(lines.fileno())
            sync(file.parent)


def lines_of(orders: Iterable[Order]) -> list[bytes]:
    return list(map(msgspec.json.encode, orders))


def read(file: Path) -> Listed:
    with explained(file), file.open(encoding="utf-8-sig", errors="replace") as lines:
        return parse(lines, file)


def parse(lines: Iterable[str], source: object) -> Listed:
    listed = Listed([], [])
    for number, line in enumerate(lines, 1):
        if order := _order(line):
            listed.orders.append(order)
        elif line.strip() and (line.endswith("\n") or not _is_torn(line)):
            listed.damaged.append(f"{source}, line {number}")
    return listed


def _order(line: str) -> Order | None:
    try:
        return msgspec.json.decode(line, type=Order)
    except msgspec.DecodeError:
        return None


def _is_torn(last: str) -> bool:
    """A write that a crash cut short, before anything was erased."""
    return '{"run_id":"'.startswith(last[:11]) and last.isprintable() and "}" not in last


def _end_the_last_line(lines: BinaryIO) -> None:
    lines.seek(max(lines.seek(0, os.SEEK_END) - 1, 0))
    if lines.read() not in (b"", b"\n"):
        lines.seek(0)
        last = lines.read().rpartition(b"\n")[2]
        if _is_torn(last.decode(errors="replace")):
            lines.truncate(lines.tell() - len(last))
        else:
            lines.write(b"\n")
