"""Tells a URL when an alert starts and stops firing.

A notice is on disk before it is sent, and stays there until the receiver takes it: delivery is in order and at least
once. The URL is often a secret, so it is in no file, error or log line, and neither is anything that the receiver says.
"""

import fcntl
import hmac
import http.client
import logging
import os
import ssl
import threading
import time
import uuid
from contextlib import closing
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlsplit

import msgspec

from tallystick import files
from tallystick.contract import instants
from tallystick.contract.findings import TallystickError
from tallystick.environment import setting
from tallystick.home import Home, explained, private, replace
from tallystick.monitor.monitor import Alerts

TIMEOUT_SECONDS = 10.0
FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0
FURTHER_OFFENCE_SECONDS = 60
"""The least time between two notices that an alert which is firing has a further offence."""

_WAITING_AN_ALERT = 8
_logger = logging.getLogger("tallystick")


class _Firing(msgspec.Struct, frozen=True):
    labels: dict[str, Any]
    summary: str
    marks: frozenset[str]
    told_at: int


class _Notice(msgspec.Struct, frozen=True):
    key: str
    body: str


class _Outbox(msgspec.Struct, frozen=True):
    firing: dict[str, _Firing] = {}
    waiting: list[_Notice] = []


class Webhook:
    """One to a home at a time, since it keeps there what it has told and has yet to tell."""

    def __init__(self, url: str, home: files.PathLike | None = None, *, secret: str | None = None) -> None:
        self._receiver = _Receiver(url, secret)
        self._path = Home(home).path / "alerts.json"
        self._hold = _hold(self._path.with_suffix(".lock"))
        try:
            self._outbox = _read(self._path)
        except BaseException:
            os.close(self._hold)
            raise
        self._changed = threading.Condition()
        self._is_closed = False
        threading.Thread(target=self._deliver, name="tallystick-webhook", daemon=True).start()

    @classmethod
    def from_environment(cls, home: files.PathLike | None = None) -> Self | None:
        """By TALLYSTICK_WEBHOOK_URL and TALLYSTICK_WEBHOOK_SECRET, or their `_FILE`s. None if there is no URL."""
        url = setting("WEBHOOK_URL")
        return None if url is None else cls(url, home, secret=setting("WEBHOOK_SECRET"))

    def notify(self, alerts: Alerts) -> None:
        """Queues whatever is news. It never waits for the network, and writes only when there is news."""
        now = time.time_ns()
        with self._changed:
            if self._is_closed:
                raise TallystickError("the webhook is closed")
            firing, waiting = dict(self._outbox.firing), list(self._outbox.waiting)
            for alert in alerts.firing:
                told = firing.get(alert.key)
                may_repeat = told and abs(now - told.told_at) >= FURTHER_OFFENCE_SECONDS * instants.SECOND
                if not told or (may_repeat and alert.marks - told.marks):
                    firing[alert.key] = _Firing(alert.labels(), alert.summary, alert.marks, now)
                    _queue(waiting, alert.key, "firing", firing[alert.key], now)
            for key in sorted(firing.keys() - {alert.key for alert in alerts.firing}) if alerts.complete else ():
                _queue(waiting, key, "resolved", firing.pop(key), now)
            if waiting != self._outbox.waiting:
                self._keep(_Outbox(firing, waiting))

    @property
    def waiting(self) -> int:
        """Notices that have not been delivered."""
        return len(self._outbox.waiting)

    def flush(self, timeout: float) -> bool:
        """Whether all were delivered in that many seconds."""
        with self._changed:
            return self._changed.wait_for(lambda: not self._outbox.waiting, timeout)

    def close(self) -> None:
        """At once. What is waiting, or under way, is sent by the next one to open this home."""
        with self._changed:
            if not self._is_closed:
                self._is_closed = True
                os.close(self._hold)
                self._changed.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _keep(self, outbox: _Outbox) -> None:
        replace(self._path, msgspec.json.encode(outbox))
        self._outbox = outbox
        self._changed.notify_all()

    def _deliver(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while notice := self._next():
            problem = self._receiver.post(notice.body.encode()) or self._strike_off()
            if problem:
                _logger.warning("An alert was not delivered to the webhook (%s); it will be sent again.", problem)
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, pause)
            pause = min(2 * pause, LONGEST_RETRY_SECONDS) if problem else FIRST_RETRY_SECONDS

    def _next(self) -> _Notice | None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self._outbox.waiting)
            return None if self._is_closed else self._outbox.waiting[0]

    def _strike_off(self) -> str | None:
        with self._changed:
            try:
                if not self._is_closed:
                    self._keep(_Outbox(self._outbox.firing, self._outbox.waiting[1:]))
            except TallystickError as error:
                return str(error)
        return None


def _queue(waiting: list[_Notice], key: str, status: str, alert: _Firing, now: int) -> None:
    if status == "firing":
        text = f"[FIRING] Tallystick {key}: {alert.summary}. `tallystick alerts` shows more."
    else:
        text = f"[RESOLVED] Tallystick {key}. It had said: {alert.summary}."
    body = {"id": str(uuid.uuid4()), "status": status, "at": instants.to_text(now)} | alert.labels
    # An alert that comes and goes while the receiver is down keeps its first notices and its last.
    same = [notice for notice in waiting if notice.key == key]
    if len(same) >= _WAITING_AN_ALERT:
        waiting.remove(same[-1])
    waiting.append(_Notice(key, msgspec.json.encode(body | {"summary": alert.summary, "text": text}).decode()))


class _Receiver:
    def __init__(self, url: str, secret: str | None) -> None:
        try:
            parts = urlsplit(url)
            self._host, self._port = parts.hostname or "", parts.port
        except ValueError:
            parts = None  # Raised below, so that the error which quotes the URL is not chained to ours.
        if not parts or not (url.isascii() and url.isprintable()) or " " in url:
            raise TallystickError("the webhook's URL is malformed")
        if parts.scheme not in ("http", "https") or not self._host:
            raise TallystickError("the webhook's URL must start with https:// or http://, and name a host")
        if parts.username is not None:
            raise TallystickError("the webhook's URL cannot hold a user or password; use a secret to sign with")
        if secret == "":
            raise TallystickError("the webhook's secret is empty")
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        self._secret = os.fsencode(secret or "")

    def post(self, body: bytes) -> str | None:
        """What went wrong, if anything. A redirect is a failure like any other."""
        headers = {"Content-Type": "application/json"}
        if self._secret:
            at = time.time_ns() // instants.SECOND
            digest = hmac.new(self._secret, b"%d.%b" % (at, body), "sha256").hexdigest()
            headers["Tallystick-Signature"] = f"t={at},v1={digest}"
        try:
            with closing(self._connection()) as connection:
                connection.request("POST", self._target, body, headers)
                with connection.getresponse() as response:
                    return None if 200 <= response.status < 300 else f"status {response.status}"
        except (OSError, http.client.HTTPException, ValueError) as error:
            return type(error).__name__

    def _connection(self) -> http.client.HTTPConnection:
        if self._tls:
            return http.client.HTTPSConnection(
                self._host, self._port or 443, timeout=TIMEOUT_SECONDS, context=self._tls
            )
        return http.client.HTTPConnection(self._host, self._port or 80, timeout=TIMEOUT_SECONDS)


def _hold(path: Path) -> int:
    with explained(path):
        descriptor = private(path, os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise TallystickError(f"{path.parent}: its alerts are already being sent by another process") from None
    return descriptor


def _read(path: Path) -> _Outbox:
    try:
        with explained(path):
            return msgspec.json.decode(path.read_bytes(), type=_Outbox) if path.exists() else _Outbox()
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise TallystickError(f"{path}: is damaged; remove it, and the alerts that are firing are sent again") from None
