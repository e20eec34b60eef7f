"""Whether a claim in doubt may be sent again, by clocks that setting the time back does not all affect."""

import math
import os
import time
from pathlib import Path

from tallystick.contract import instants
from tallystick.service.action import Action
from tallystick.service.claims import Claim, Session

_PROCESS_CLOCK = f"process {os.urandom(8).hex()}"


def read_uptime() -> tuple[str, int]:
    """Return the name and nanoseconds of a clock that cannot be set, and that counts the time of a suspension.

    Only Linux names each boot. Elsewhere, readings are comparable only within this process and its forks.
    """
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"boot {boot_id}", int(float(Path("/proc/uptime").read_text().split()[0]) * instants.SECOND)
    except OSError:
        return _PROCESS_CLOCK, time.clock_gettime_ns(time.CLOCK_MONOTONIC)


def read_clocks(session: Session) -> dict[str, int]:
    """Return, by name, the nanoseconds of each clock that is independent of this machine's time of day."""
    clocks = dict([read_uptime()])
    if (server_time := session.read_server_time()) is not None:
        clocks["database"] = server_time
    return clocks


def may_resend(claim: Claim, action: Action, session: Session) -> bool:
    """Return whether a request that is sent now arrives before the target forgets the claim's key."""
    if claim.state != "doubt" or claim.is_found or claim.is_busy or not action.key_lifetime:
        return False
    return action.key_lifetime == math.inf or _measure_age(claim, session) + action.timeout < action.key_lifetime


def _measure_age(claim: Claim, session: Session) -> float:
    """Return the most seconds that any clock shows since the first send, or infinity if that is not reliable."""
    clocks, earlier = read_clocks(session), claim.first_sent_clocks
    ages = [time.time_ns() - claim.first_sent, *(clocks[name] - earlier[name] for name in clocks.keys() & earlier)]
    return math.inf if len(ages) < 2 or min(ages) < 0 else max(ages) / instants.SECOND
