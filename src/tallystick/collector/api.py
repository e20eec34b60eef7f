"""The read API. Each route is declared once; its checks and its OpenAPI entry follow from that."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from msgspec import Meta, Struct

from tallystick.collector.access import AGENT
from tallystick.collector.refusals import Refusal
from tallystick.contract import instants
from tallystick.contract.findings import Json, NoMatch, TallystickError
from tallystick.crypto.encoding import to_base64
from tallystick.evidence.sli import GROUPINGS
from tallystick.home import Home
from tallystick.log.api import Log
from tallystick.log.tenancy import tenants_of
from tallystick.log.tokens import Grant, Scope, Tokens, require_valid

Handler = TypeVar("Handler", bound=Callable[[Log, Grant, Any], object])


def matching(pattern: str) -> Meta:
    """Python's `$` lets a last newline through, and JSON Schema has no `\\Z`."""
    return Meta(pattern=rf"^(?:{pattern})$(?!\n)")


Text = Annotated[str, Meta(min_length=1, max_length=1024)]
RunId = Annotated[str, matching("[0-9a-fA-F]{8}(-?[0-9a-fA-F]{4}){3}-?[0-9a-fA-F]{12}")]
Digest = Annotated[str, matching("sha256:[a-f0-9]{64}")]
Moment = Annotated[str, Meta(max_length=64, description="ISO 8601, or an age such as 24h.")]
Size = Annotated[int, Meta(ge=0, le=2**53)]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    scopes: tuple[str, ...]
    """Any one of them will do."""
    handler: Callable[[Log, Grant, Any], object]
    is_quick: bool

    @property
    def parameters(self) -> type[Struct]:
        asked: type[Struct] = get_type_hints(self.handler)["asked"]
        return asked


ROUTES: list[Route] = []


def _route(line: str, *scopes: str, is_quick: bool = False) -> Callable[[Handler], Handler]:
    def declare(handler: Handler) -> Handler:
        method, path = line.split()
        ROUTES.append(Route(method, path, scopes, handler, is_quick))
        return handler

    return declare


def answer(log: Log, handler: Callable[[Log, Grant, Any], object], grant: Grant, asked: Struct) -> str | bytes:
    """Text, or JSON."""
    found = handler(log, grant, asked)
    return found if isinstance(found, str) else msgspec.json.encode(found)


def malformed(error: Exception, parameters: type[Struct]) -> Refusal:
    """The library's message may quote what was sent, so only the name of one of our own parameters is taken from it."""
    names = parameters.__struct_fields__
    if named := next((name for name in names if f"$.{name}" in str(error) or f"field `{name}`" in str(error)), None):
        return Refusal(400, f"`{named}` is missing or malformed; /openapi.json describes it")
    return Refusal(400, f"the request is malformed; its parameters are: {', '.join(names) or 'none'}")


class Nothing(Struct, forbid_unknown_fields=True):
    """A misspelt filter is an error, since to ignore it would give a wrong figure."""


class Window(Nothing):
    since: Moment | None = None
    until: Moment | None = None
    workflow: Text | None = None
    release: Text | None = None
    tenant: Annotated[Text, Meta(description="Its pseudonym or its raw id.")] | None = None

    def filters(self, log: Log, grant: Grant) -> dict[str, Any]:
        now = datetime.now(UTC)
        try:
            since, until = (instants.moment(text, now) if text else None for text in (self.since, self.until))
            if since and until and instants.from_datetime(since) > instants.from_datetime(until):
                raise ValueError("the window ends before it starts")
        except (ValueError, OverflowError) as error:
            raise Refusal(400, str(error)) from None
        if grant.tenant and self.tenant and not log.tenant(grant.tenant).is_in(log.tenant(self.tenant).pseudonyms):
            raise Refusal(403, "the token is for another tenant")
        named = {"workflow": self.workflow, "release": self.release, "tenant": self.tenant, "only": grant.tenant}
        return {"since": since, "until": until} | named


class Page(Window):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100
    after: Annotated[RunId, Meta(description="The `next` of the page before.")] | None = None


class Grouped(Window):
    by: Annotated[str, matching("({0})(,({0})){{0,3}}".format("|".join(GROUPINGS)))] | None = None


class OneRun(Nothing):
    run_id: RunId


class Operation(Nothing):
    operation_id: Digest


class FoldedHashes(Nothing):
    folded_key_hash: Digest
    folded_resource_hash: Digest


class Inclusion(Nothing):
    index: Size
    size: Size


class Consistency(Nothing):
    old_size: Size
    size: Size


class NewToken(Nothing):
    scopes: list[Scope]
    tenant: Text | None = None
    name: str = ""


class OneToken(Nothing):
    id: Annotated[str, matching("[a-f0-9]{12}")]


@_route("GET /v1/runs", "read")
def list_runs(log: Log, grant: Grant, asked: Page) -> Json:
    """Runs, newest first: `runs`, each as `runs --json` prints it, and `next`, which is null on the last page."""
    found = list(log.runs(**asked.filters(log, grant), limit=asked.limit + 1, after=asked.after))
    page = found[: asked.limit]
    return {"runs": [run.to_json() for run in page], "next": page[-1].run_id if len(found) > len(page) else None}


@_route("GET /v1/runs/{run_id}", "read", AGENT)
def show_run(log: Log, grant: Grant, asked: OneRun) -> Json:
    """One run with its records, as `show --json` prints it."""
    return log.show(asked.run_id, only=grant.tenant).to_json()


@_route("GET /v1/runs/{run_id}/bundle", "read")
def bundle(log: Log, grant: Grant, asked: OneRun) -> Json:
    """The run as a signed TraceBundle."""
    if not grant.tenant:
        return log.bundle(asked.run_id)
    log.show(asked.run_id, only=grant.tenant)
    made, tenant = log.bundle(asked.run_id), log.tenant(grant.tenant)
    for record in made["metadata"]["tallystick"]["records"]:
        if not tenants_of(record["confidential"].get("fields", {})) <= set(tenant.pseudonyms):
            raise Refusal(403, "the bundle would hold another tenant's records")
    return made


@_route("GET /v1/slis", "read")
def slis(log: Log, grant: Grant, asked: Grouped) -> Json:
    """The seven SLIs, as `sli --json` prints them."""
    return log.sli(**asked.filters(log, grant), by=asked.by.split(",") if asked.by else ())


@_route("GET /v1/checkpoint", "read", is_quick=True)
def checkpoint(log: Log, grant: Grant, asked: Nothing) -> str:
    """The signed note for the log as it is now."""
    return log.checkpoint()


@_route("GET /v1/proofs/inclusion", "read", is_quick=True)
def inclusion_proof(log: Log, grant: Grant, asked: Inclusion) -> Json:
    """A leaf's `leaf_hash`, and its RFC 6962 `proof` in the tree of a size, in base64."""
    leaf, proof = log.inclusion_proof(asked.index, asked.size)
    return {"leaf_hash": to_base64(leaf), "proof": list(map(to_base64, proof))}


@_route("GET /v1/proofs/consistency", "read", is_quick=True)
def consistency_proof(log: Log, grant: Grant, asked: Consistency) -> Json:
    """The RFC 6962 `proof`, in base64, that the tree of a size extends an older one."""
    return {"proof": list(map(to_base64, log.consistency_proof(asked.old_size, asked.size)))}


@_route("GET /v1/settings", "read", "ingest", is_quick=True)
def settings(log: Log, grant: Grant, asked: Nothing) -> Json:
    """The `charter` and the `trust` in force, and the token's `tenant`."""
    current = log.settings()
    return {"charter": current.charter.document, "trust": current.trust.document, "tenant": grant.tenant}


@_route("GET /v1/operations/{operation_id}", "read", AGENT, is_quick=True)
def operation(log: Log, grant: Grant, asked: Operation) -> object:
    """Whether an operation `is_committed`, and the services that it is `in_doubt_at`."""
    return log.history(asked.operation_id, tenant=grant.tenant)


@_route("GET /v1/competing-intents", "read", AGENT, is_quick=True)
def list_competing_intents(log: Log, grant: Grant, asked: FoldedHashes) -> object:
    """The `intents` on any spelling of an operation that were not refused, and the open ones on its resource."""
    return {
        "intents": log.list_competing_intents(asked.folded_key_hash, asked.folded_resource_hash, tenant=grant.tenant)
    }


@_route("GET /v1/tokens", "admin", is_quick=True)
def list_tokens(log: Log, grant: Grant, asked: Nothing) -> Json:
    """The `tokens`, without their secrets."""
    with closing(Tokens(Home(log.home))) as tokens:
        return {"tokens": [each for each in tokens.all() if grant.tenant in (None, each.tenant)]}


@_route("POST /v1/tokens", "admin", is_quick=True)
def create_token(log: Log, grant: Grant, asked: NewToken) -> Json:
    """Makes a `token`. An admin who is bound to a tenant makes only that tenant's."""
    if grant.tenant and asked.tenant not in (None, grant.tenant):
        raise Refusal(403, "the token is for another tenant")
    try:
        require_valid(asked.scopes, asked.tenant, asked.name)
    except TallystickError as error:
        raise Refusal(400, str(error)) from None
    with closing(Tokens(Home(log.home))) as tokens:
        token, made = tokens.create(asked.scopes, tenant=grant.tenant or asked.tenant, name=asked.name)
    described: Json = msgspec.to_builtins(made)
    return {"token": token} | described


@_route("DELETE /v1/tokens/{id}", "admin", is_quick=True)
def revoke_token(log: Log, grant: Grant, asked: OneToken) -> Json:
    """Revokes a token."""
    with closing(Tokens(Home(log.home))) as tokens:
        if not any(each.id == asked.id and grant.tenant in (None, each.tenant) for each in tokens.all()):
            raise NoMatch
        tokens.revoke(asked.id)
    return {}
