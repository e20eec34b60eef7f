"""`EffectService`: actions served over HTTP, from a process whose key the agent never holds."""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from tallystick import files
from tallystick.contract import jsontext
from tallystick.contract.findings import Invalid, TallystickError
from tallystick.crypto.canonical import canonical
from tallystick.crypto.keys import Signer
from tallystick.crypto.trust import Trust, key_entry
from tallystick.delivery.destination import connect
from tallystick.home import make_folder
from tallystick.log.reencryption import Owner
from tallystick.log.request_keys import ensure_request_key
from tallystick.service.action import Action
from tallystick.service.claim_store import Claims
from tallystick.service.connections import mark_authenticated
from tallystick.service.messages import MESSAGE_BYTES, PATH, Message, Rejected, Sweep, Unreachable
from tallystick.service.notary import Notary
from tallystick.service.office import Agent, Office
from tallystick.service.target import as_json
from tallystick.service.threads import in_a_thread

_SWEEP_SECONDS = 30
_AT_ONCE = 128
_BODY_TIMEOUT_SECONDS = 30

Event = MutableMapping[str, Any]
Response = tuple[int, bytes]


class EffectService:
    """An ASGI app. Its claims are in `state`, or on the database server if one is configured."""

    def __init__(
        self,
        actions: Iterable[Action],
        *,
        signer: Signer,
        issuer: str,
        state: files.PathLike,
        agents: Iterable[Agent],
        approvers: Trust | files.PathLike | None = None,
        home: files.PathLike | None = None,
    ) -> None:
        listed = list(agents)
        self._agents = {_hashed(agent.token): agent for agent in listed}
        if not listed or len(self._agents) < len(listed) or any(len(agent.token) < 16 for agent in listed):
            raise TallystickError("a service needs an agent, and each needs its own token of 16 characters or more")
        # The log's trust is the agent's to change, so the service keeps its own list, less any key of the agent's.
        entries = files.read_trust(approvers or Trust()).document["keys"]
        trusted = Trust({"keys": [entry for entry in entries if not entry.get("self_attested")]})
        log, served = connect(home), list(actions)
        _ = log.secrets  # A service without the keys fails here, not at each request.
        make_folder(Path(state), inherit_owner=False)
        names = [each.name for action in served for each in (action, action.compensation()) if each]
        claims = Claims(Path(state).absolute(), log, Owner.for_service(issuer, names))
        self.server = claims.server
        """Where its claims are, if not in `state`."""
        ensure_request_key(Path(state).absolute(), signer)
        self.office = Office(served, Notary(signer, issuer), claims, log, lambda: trusted)
        self.trust = {"keys": [key_entry(signer, issuer, ["commit", "readback"]) | {"actions": names}]}
        """What the agent's log has to trust."""
        self._room = asyncio.Semaphore(_AT_ONCE)

    def authenticate(self, authorization: str) -> Agent | None:
        scheme, _, token = authorization.partition(" ")
        return self._agents.get(_hashed(token)) if scheme.lower() == "bearer" else None

    def respond(self, agent: Agent, body: bytes) -> Response:
        """One message's status and reply, whatever serves it."""
        try:
            document = jsontext.parse(body)
            canonical(document)
            message = msgspec.convert(document, Message)
        except (Invalid, msgspec.ValidationError):
            return _error(400, "the message is malformed")
        try:
            reply = self.office.handle(agent, message)
        except Rejected as error:
            return _error(403, str(error), error.stop_reason)
        except Unreachable:
            return _error(503, "the service failed; its own log says why")
        reply.result = as_json(reply.result)
        return 200, msgspec.json.encode(reply)

    async def __call__(
        self, scope: Event, receive: Callable[[], Awaitable[Event]], send: Callable[[Event], Awaitable[None]]
    ) -> None:
        if scope["type"] == "lifespan":
            await receive()
            sweeping = asyncio.create_task(self._sweep_for_ever())
            await send({"type": "lifespan.startup.complete"})
            await receive()
            sweeping.cancel()
            await asyncio.wait([sweeping])
            await send({"type": "lifespan.shutdown.complete"})
        elif scope["type"] == "http":
            status, body = await self._answer(scope, receive)
            headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
            headers += [(b"www-authenticate", b"Bearer")] * (status == 401)
            await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: Event, receive: Callable[[], Awaitable[Event]]) -> Response:
        if scope["method"] == "GET" and scope["path"].endswith("/healthz"):
            return 200, b"{}"
        agent = self.authenticate(dict(scope["headers"]).get(b"authorization", b"").decode("latin-1"))
        if not agent:
            return UNAUTHENTICATED
        mark_authenticated()
        if scope["method"] != "POST" or not scope["path"].endswith(PATH):
            return _error(404, f"messages are posted to {PATH}")
        body, more = bytearray(), True
        try:
            async with asyncio.timeout(_BODY_TIMEOUT_SECONDS):
                while more:
                    event = await receive()
                    body += event.get("body", b"")
                    more = event.get("more_body", False)
                    if len(body) > MESSAGE_BYTES:
                        return _error(413, "the message is too large")
        except TimeoutError:
            return _error(408, f"the message did not arrive within {_BODY_TIMEOUT_SECONDS} seconds")
        async with self._room:
            return await in_a_thread(partial(self.respond, agent, bytes(body)))

    async def _sweep_for_ever(self) -> None:
        """So that an effect reaches the log though the service crashed and its agent never comes back."""
        while True:
            with suppress(Unreachable):  # Already logged.
                await in_a_thread(partial(self.office.handle, Agent(""), Sweep()))
            await asyncio.sleep(_SWEEP_SECONDS)


def _hashed(token: str) -> bytes:
    """Looking up a hash takes a time that says nothing about the token."""
    return hashlib.sha256(token.encode()).digest()


def _error(status: int, message: str, stop_reason: str = "internal_error") -> Response:
    return status, msgspec.json.encode({"error": message, "stop_reason": stop_reason})


UNAUTHENTICATED = _error(401, "the service does not know this token", "policy_denied")
