"""The console's routes: who is asking, what for, and the headers that keep a page to itself."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from hashlib import sha256
from typing import Annotated, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.routing import Route

from tallystick.collector import api
from tallystick.collector.access import Access
from tallystick.collector.console import questions, search, views
from tallystick.collector.console.search import Found
from tallystick.collector.refusals import Faults, Refusal
from tallystick.collector.watch import Watch
from tallystick.collector.workers import Readers
from tallystick.demo.history import is_generated
from tallystick.evidence.sli import BEHIND
from tallystick.log.api import Log
from tallystick.log.sessions import LIFE_SECONDS
from tallystick.log.tokens import Grant
from tallystick.pages import console as pages
from tallystick.pages.console import ROOT, Link, Visitor
from tallystick.service.connections import mark_authenticated

Asked = TypeVar("Asked", bound=msgspec.Struct)
Endpoint = Callable[[Request], Awaitable[Response]]
View = Callable[[Request, Grant], Awaitable[Response]]

_POLICY = (
    "default-src 'none'; style-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_FORM_BYTES = 32 * 1024
_FORM_SECONDS = 10
_RELOAD_SECONDS = 5
_WORTH_RETURNING_TO = re.compile(rf"{ROOT}(/log|/search|/runs(/[0-9a-f-]{{36}})?)?")

Sealed = Annotated[str, api.matching("[A-Za-z0-9_-]{1,4096}")]
Figure = Annotated[str, api.matching("|".join((*map(re.escape, BEHIND), r"check\.[a-z0-9_-]{1,40}")))]


class _Scoped(api.Nothing):
    workflow: api.Text | None = None
    of: Sealed | None = None


class _Overview(_Scoped):
    window: Annotated[str, api.matching("|".join((*questions.WINDOWS, questions.ALL)))] | None = None


class _Runs(_Scoped):
    figure: Figure = "runs"
    since: api.Moment | None = None
    until: api.Moment | None = None
    after: Annotated[str, api.matching(r"-?[0-9]{1,19}\.[0-9a-f]{32}")] | None = None


class _Resource(api.Nothing):
    of: Sealed
    page: Annotated[int, Meta(ge=0, le=10**6)] = 0


class Console:
    def __init__(self, log: Log, access: Access, readers: Readers, watch: Watch, faults: Faults) -> None:
        self._log, self._access, self._readers, self._watch, self._faults = log, access, readers, watch, faults
        self._sessions, self._is_generated = access.sessions, is_generated(log.home)
        # A browser sends a cookie to every port of a host, so each log has a name of its own.
        self._cookie = f"tallystick_{sha256(log.secrets.origin.encode()).hexdigest()[:8]}"

    def routes(self) -> list[Route]:
        shown = {
            "": self._overview,
            "/runs": self._runs,
            "/runs/{run_id}": self._run,
            "/runs/{run_id}/bundle": self._bundle,
            "/resource": self._resource,
            "/log": self._the_log,
            "/search": self._search_form,
        }
        posted = {"/search": self._signed_in(self._search), "/sign-in": self._sign_in, "/sign-out": self._sign_out}
        return [
            *(Route(path, lambda _: RedirectResponse(ROOT, 303)) for path in ("/", f"{ROOT}/", f"{ROOT}/sign-in")),
            Route(f"{ROOT}/assets/{{name}}", self._guarded(_asset)),
            *(Route(ROOT + path, self._guarded(self._signed_in(view))) for path, view in shown.items()),
            *(Route(ROOT + path, self._guarded(endpoint), methods=["POST"]) for path, endpoint in posted.items()),
            Route(f"{ROOT}/{{rest:path}}", self._guarded(self._signed_in(_nowhere))),
        ]

    def _guarded(self, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            try:
                if request.method == "POST" and not _is_from_our_page(request):
                    raise Refusal(403, "this form was sent from another site")
                response = await endpoint(request)
            except Exception as error:
                refusal = self._faults.refusal(error)
                visitor = self._visitor(request, getattr(request.state, "grant", None))
                page = pages.render("refused", visitor, status=refusal.status, message=refusal.message)
                response = HTMLResponse(page, refusal.status, refusal.headers)
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return guarded

    def _signed_in(self, view: View) -> Endpoint:
        async def signed_in(request: Request) -> Response:
            cookie = request.cookies.get(self._cookie)
            grant = await self._access.ask(self._sessions.grant, cookie) if cookie else None
            try:
                request.state.grant = grant or await self._access.grant(request.headers, "read")
            except Refusal:
                return self._sign_in_form(request, request.scope["path"])
            mark_authenticated()
            return await view(request, request.state.grant)

        return signed_in

    def _visitor(self, request: Request, grant: Grant | None) -> Visitor:
        return Visitor(
            address=f"{'https' if _is_encrypted(request) else 'http'}://{request.headers.get('host', 'localhost')}",
            is_generated=self._is_generated,
            needs_tokens=self._access.needs_tokens,
            is_admitted=grant is not None,
            name=grant.name or grant.id if grant else "",
            tenant=grant.tenant if grant else None,
        )

    def _sign_in_form(self, request: Request, then: str, problem: str = "") -> Response:
        page = pages.render("sign_in", self._visitor(request, None), then=_return_to(then), problem=problem)
        return HTMLResponse(page, 401, {"WWW-Authenticate": "Bearer"})

    async def _sign_in(self, request: Request) -> Response:
        form = await _form(request)
        token, then = form.get("token", ""), form.get("then", "")
        grant = await self._access.ask(self._access.tokens.find, token)
        if not grant or not grant.allows("read"):
            problem = "That token lacks the scope read." if grant else "That token is unknown, or was revoked."
            return self._sign_in_form(request, then, problem)
        await self._access.ask(self._sessions.end, request.cookies.get(self._cookie, ""))
        return self._with_cookie(
            request, _return_to(then), await self._access.ask(self._sessions.begin, grant), LIFE_SECONDS
        )

    async def _sign_out(self, request: Request) -> Response:
        await self._access.ask(self._sessions.end, request.cookies.get(self._cookie, ""))
        return self._with_cookie(request, ROOT, "", 0)

    def _with_cookie(self, request: Request, then: str, value: str, seconds: int) -> Response:
        response = RedirectResponse(then, 303)
        is_secure = _is_encrypted(request)
        response.set_cookie(self._cookie, value, seconds, path=ROOT, secure=is_secure, httponly=True, samesite="strict")
        return response

    async def _overview(self, request: Request, grant: Grant) -> Response:
        asked = _asked(request, _Overview)
        found = Found.opened(self._log, asked.of)
        scope = questions.Scope(workflow=asked.workflow, tenant=found.tenant, only=grant.tenant)
        survey = await self._watch.ask(questions.survey, scope, asked.window)
        visitor, named = self._visitor(request, grant), msgspec.structs.asdict(asked)
        page = await self._readers.read(views.overview, visitor, found, named, survey)
        is_loading = not (survey.reading.complete or survey.reading.has_failed)
        return HTMLResponse(page, headers={"Refresh": str(_RELOAD_SECONDS)} if is_loading else None)

    async def _runs(self, request: Request, grant: Grant) -> Response:
        asked = _asked(request, _Runs)
        found, window = (
            Found.opened(self._log, asked.of),
            api.Window(asked.since, asked.until).filters(self._log, grant),
        )
        scope = questions.Scope(workflow=asked.workflow, tenant=found.tenant, only=grant.tenant)
        since, until = window["since"], window["until"]
        listing = await self._watch.ask(questions.listing, scope, asked.figure, since, until, asked.after)
        named = msgspec.structs.asdict(asked) | {"since": since, "until": until}
        return HTMLResponse(await self._readers.read(views.runs, self._visitor(request, grant), found, named, listing))

    async def _resource(self, request: Request, grant: Grant) -> Response:
        asked, visitor = _asked(request, _Resource), self._visitor(request, grant)
        if not (found := Found.opened(self._log, asked.of)).targets:
            raise Refusal(400, "this link names no resource; search again")
        return HTMLResponse(await self._readers.read(views.resource, visitor, found, asked.of, asked.page))

    async def _run(self, request: Request, grant: Grant) -> Response:
        run_id = _asked(request, api.OneRun).run_id
        return HTMLResponse(await self._readers.read(views.run, self._visitor(request, grant), run_id))

    async def _bundle(self, request: Request, grant: Grant) -> Response:
        asked = _asked(request, api.OneRun)
        bundle = await self._readers.read(api.answer, api.bundle, grant, asked)
        saved_as = f'attachment; filename="bundle-{asked.run_id.lower()}.json"'
        return Response(bundle, headers={"Content-Disposition": saved_as}, media_type="application/json")

    async def _the_log(self, request: Request, grant: Grant) -> Response:
        return HTMLResponse(await self._readers.read(views.the_log, self._visitor(request, grant)))

    async def _search_form(self, request: Request, grant: Grant) -> Response:
        missed = "missed" in request.query_params
        return HTMLResponse(pages.render("search", self._visitor(request, grant), missed=missed))

    async def _search(self, request: Request, grant: Grant) -> Response:
        """It always redirects, so that neither the answer nor the browser's history holds what was typed."""
        form, then = await _form(request), f"{ROOT}/search?missed"
        found = await self._readers.read(search.look_up, form.get("id", ""), form.get("tenant", ""), grant.tenant)
        if isinstance(found, str):
            then = f"{ROOT}/runs/{found}"
        elif found and found.targets:
            then = Link("/resource", {})(of=found.sealed(self._log))
        elif found:
            scope = questions.Scope(workflow=None, tenant=found.tenant, only=grant.tenant)
            if await self._watch.ask(questions.may_have_runs, scope):
                then = Link("/runs", {})(of=found.sealed(self._log))
        return RedirectResponse(then, 303)


async def _asset(request: Request) -> Response:
    if not (asset := pages.assets().get(request.path_params["name"])):
        raise Refusal(404, "there is no such thing")
    return Response(asset.text, headers={"Cache-Control": "max-age=31536000, immutable"}, media_type=asset.type)


async def _nowhere(request: Request, grant: Grant) -> Response:
    raise Refusal(404, "there is no such page")


def _asked(request: Request, parameters: type[Asked]) -> Asked:
    """A form sends its empty fields too."""
    given = {name: value for name, value in request.query_params.items() if value}
    try:
        return msgspec.convert(given | request.path_params, parameters, strict=False)
    except ValueError as error:
        raise api.malformed(error, parameters) from None


async def _form(request: Request) -> dict[str, str]:
    """Not through the room that ingest uses, which someone with no token could then fill."""
    body = b""
    try:
        async with asyncio.timeout(_FORM_SECONDS):
            async for chunk in request.stream():
                if len(body := body + chunk) > _FORM_BYTES:
                    raise Refusal(413, "the form is too large")
        return {name: value.strip() for name, value in parse_qsl(body.decode(), max_num_fields=8, errors="strict")}
    except (ValueError, TimeoutError, ClientDisconnect):
        raise Refusal(400, "the form is malformed, or was cut short") from None


def _is_from_our_page(request: Request) -> bool:
    """The cookie's rule takes another port of the same host for the same site, and `--no-tokens` has no cookie."""
    if site := request.headers.get("sec-fetch-site"):
        return site in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is None or origin.partition("://")[2] == request.headers.get("host")


def _is_encrypted(request: Request) -> bool:
    """Behind a proxy that ends TLS, only the headers show it."""
    told = request.headers.get("origin", "").startswith("https:") or request.headers.get("x-forwarded-proto") == "https"
    return told or request.scope["scheme"] == "https"


def _return_to(path: str) -> str:
    return path if _WORTH_RETURNING_TO.fullmatch(path) else ROOT
