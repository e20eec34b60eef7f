"""A claim in doubt is sent again only while reliable clocks show that the target still honours its key."""

import pytest

from tallystick import Done, Unknown
from tallystick.service import resend

from payments import attempt, raising, shift_clock

KEY_LIFETIME = 1000


@pytest.fixture
def action(recorder, payments):
    """Its operation is in doubt, and its next send succeeds."""
    assert type(attempt(recorder, payments.action(commit=raising(TimeoutError)))[1]) is Unknown
    return payments.action(key_lifetime=KEY_LIFETIME)


def shift_uptime(monkeypatch, seconds, boot_name=None):
    name, uptime = resend.read_uptime()
    monkeypatch.setattr(resend, "read_uptime", lambda: (boot_name or name, uptime + seconds * 10**9))


@pytest.mark.parametrize(
    ("wall_seconds", "uptime_seconds", "expected"),
    [(500, 500, Done), (1, 2000, Unknown), (2000, 1, Unknown), (-500, 1, Unknown), (980, 980, Unknown)],
)
def test_resend_needs_every_clock_within_the_key_lifetime(
    recorder, payments, action, monkeypatch, wall_seconds, uptime_seconds, expected
):
    shift_clock(monkeypatch, wall_seconds), shift_uptime(monkeypatch, uptime_seconds)
    assert (type(attempt(recorder, action)[1]), len(payments.paid)) == (expected, expected is Done)


def test_resend_after_a_reboot_needs_a_database_server_clock(recorder, action, monkeypatch, request):
    shift_uptime(monkeypatch, 0, "another boot")
    assert type(attempt(recorder, action)[1]) is (Done if request.config.getoption("postgres") else Unknown)
