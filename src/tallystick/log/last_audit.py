"""What the last audit found, kept in the home for the console to show. It is a note, and no evidence."""

import time
from contextlib import suppress
from pathlib import Path

import msgspec

from tallystick.contract.findings import TallystickError
from tallystick.home import explained, replace
from tallystick.log.audit import Audit

_FILE = "audit.json"


class LastAudit(msgspec.Struct, frozen=True):
    at: int
    size: int
    failed: list[str]
    """The codes of its findings. Their places would name runs, of any tenant."""
    had_own_checkpoint: bool
    """The auditor brought one."""


def keep(home: Path, report: Audit) -> None:
    """An auditor's copy is often read-only, and the audit holds no less for that."""
    failed = sorted({finding.check for finding in report.findings})
    kept = LastAudit(time.time_ns(), report.size, failed, "since" in report.anchors)
    with suppress(TallystickError):
        replace(home / _FILE, msgspec.json.encode(kept))


def read(home: Path) -> LastAudit | None:
    """None if there has been none."""
    path = home / _FILE
    try:
        with explained(path):
            return msgspec.json.decode(path.read_bytes(), type=LastAudit) if path.exists() else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TallystickError(f"{path}: is damaged; `tallystick audit` writes it again") from None
