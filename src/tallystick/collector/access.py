"""Who is asking, and whether they may."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tallystick.collector.refusals import Refusal
from tallystick.delivery.endpoint import is_loopback
from tallystick.delivery.remote import SECRET_HEADER
from tallystick.home import Home
from tallystick.log import homes
from tallystick.log.database import place_of
from tallystick.log.server import Server
from tallystick.log.sessions import Sessions
from tallystick.log.tokens import Grant, Tokens
from tallystick.service.connections import mark_authenticated

T = TypeVar("T")

AGENT = "agent"
"""No token has this scope. It is that of an ingest token whose holder has also shown the shared secret."""

_ANYONE = Grant("", "", ("ingest", "read"))


class Access:
    def __init__(self, home: Home, *, needs_tokens: bool) -> None:
        self.tokens, self.needs_tokens, self._home = Tokens(home), needs_tokens, home
        self.sessions, self._is_far = Sessions(self.tokens), isinstance(place_of(home), Server)

    async def ask(self, question: Callable[..., T], *arguments: Any) -> T:
        """Of the tokens or the sessions. A server may be slow or gone, so the event loop does not wait for it."""
        return await asyncio.to_thread(question, *arguments) if self._is_far else question(*arguments)

    async def grant(self, headers: Mapping[str, str], *scopes: str) -> Grant:
        """The grant of a request that has any one of the scopes. The headers' names are in lower case."""
        grant = await self.ask(self._grant, headers, scopes)
        mark_authenticated()
        return grant

    def _grant(self, headers: Mapping[str, str], scopes: tuple[str, ...]) -> Grant:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        grant = self.of(token.strip() if scheme.lower() == "bearer" else "", headers.get("host"))
        proof = headers.get(SECRET_HEADER.lower())
        if proof and not self._home.secrets.shared.is_shown_by(proof):
            homes.keep_up(self._home)  # It may have been rotated from another home.
            if not self._home.secrets.shared.is_shown_by(proof):
                raise Refusal(409, "the sender's secret is not this log's; `tallystick keys secret` prints that")
        if not any(map(grant.allows, scopes)) and not (AGENT in scopes and proof and grant.allows("ingest")):
            raise Refusal(403, f"the token lacks the scope {scopes[0]}")
        return grant

    def of(self, token: str, host: str | None) -> Grant:
        if grant := token and self.tokens.find(token):
            return grant
        # A web page can reach loopback under a name of its own, and must not be taken for a local program.
        if not self.needs_tokens and not token.startswith("tst_") and (host is None or _is_local(host)):
            return _ANYONE
        raise Refusal(401, "a valid token is needed, as `Authorization: Bearer`; `tallystick token create` makes one")


def _is_local(host: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host}").hostname or "")
    except ValueError:
        return False
