"""An MCP server: the pause is an elicitation, whose one field takes the signed answer.

Nothing from the client is believed but that signature. The request that a call resumes comes from `requestState`,
which the server seals, and the parties come from the `run` callback each time.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tallystick.agent.guard import Mode
from tallystick.agent.stops import AwaitingApproval
from tallystick.contract import jsontext
from tallystick.contract.findings import Invalid, Json, TallystickError
from tallystick.environment import needing
from tallystick.hooks.answers import MARK, Answer, Answered, packed, unpacked
from tallystick.hooks.call import Call, Effect
from tallystick.hooks.hook import Function, Hook, KeyOf, RunOf
from tallystick.service.action import Action

with needing("mcp", "this hook"):
    import anyio
    from mcp.server.mcpserver import Context
    from mcp.shared.message import ServerMessageMetadata
    from mcp_types import (
        CallToolResult,
        ElicitRequest,
        ElicitRequestFormParams,
        ElicitResult,
        InputRequiredResult,
        TextContent,
    )
    from mcp_types.version import is_version_at_least

__all__ = ["Effect", "answer", "guarded", "pending"]

_FIRST_WITH_REQUEST_STATE = "2026-07-28"
_LONGEST_APPROVAL = 16 * 1024
_ASKING = "This needs an approver's signed answer:\n"
_FORM = {
    "type": "object",
    "properties": {"approval": {"type": "string", "description": "The approver's signed answer, as JSON."}},
    "required": ["approval"],
}


def guarded(action: Action, *, run: RunOf, key: KeyOf | None = None) -> Callable[[Function], Function]:
    """Makes a function for `@server.tool()`. The callbacks are given the `Context`."""

    def decorate(function: Function) -> Function:
        # A run that the server was started in is not its clients'.
        hook = Hook(action, function, run, key, Context, joins_current_run=False)

        async def tool(*positional: Any, **named: Any) -> CallToolResult | InputRequiredResult:
            context, arguments = hook.bind(positional, named)

            async def attempt(given: Answer | None, mode: Mode, *, is_cancelled: bool) -> CallToolResult:
                def perform_call(call: Call) -> Json:
                    if is_cancelled:  # Nobody decided, so the run ends without a rejection.
                        call.run.cancel()
                    return call.perform(given, mode)

                result = await hook.acall(None, context, arguments, perform_call)
                text = TextContent(text=json.dumps(result))
                return CallToolResult(content=[text], structured_content=result, is_error=result["status"] != "done")

            response, state = (context.input_responses or {}).get(MARK), context.request_state
            may_wait = _can_be_asked(context) and not (state and response)
            try:
                given = _heard(json.loads(state), response) if state else None
                mode: Mode = "may_wait" if may_wait else "cannot_wait"
                return await attempt(given, mode, is_cancelled=bool(state) and _is_dismissal(response))
            except AwaitingApproval as waiting:
                request = waiting.request
            question = _question(request)
            if is_version_at_least(context.protocol_version, _FIRST_WITH_REQUEST_STATE):
                return InputRequiredResult(input_requests={MARK: question}, request_state=json.dumps(request))
            try:
                response = await context.session.send_request(
                    question, ElicitResult, metadata=ServerMessageMetadata(related_request_id=context.request_id)
                )
            except BaseException:  # An older client can answer only on this connection, so nobody ever will.
                with anyio.CancelScope(shield=True):
                    await attempt(Answer(request), "cannot_wait", is_cancelled=True)
                raise
            return await attempt(_heard(request, response), "cannot_wait", is_cancelled=_is_dismissal(response))

        return hook.present(tool, CallToolResult | InputRequiredResult)

    return decorate


def pending(pause: object) -> list[Json]:
    """For a client: the request in what `call_tool` returned, or in what its elicitation callback was given."""
    if isinstance(pause, InputRequiredResult):
        pause = getattr((pause.input_requests or {}).get(MARK), "params", None)
    if not isinstance(pause, ElicitRequestFormParams) or not pause.message.startswith(_ASKING):
        return []
    return [jsontext.parse(pause.message.removeprefix(_ASKING).encode())]


def answer(pause: InputRequiredResult | ElicitRequestFormParams, *answered: Answered) -> Any:
    """For a client: the keyword arguments with which to call the tool again, or its elicitation callback's result."""
    answers = packed(pending(pause), answered)
    if not answered:
        raise TallystickError("give the answer to the request")
    approval = answers[0]["approval"]
    response = ElicitResult(action="decline")
    if approval is not None:
        response = ElicitResult(action="accept", content={"approval": json.dumps(approval)})
    if isinstance(pause, InputRequiredResult):
        return {"input_responses": {MARK: response}, "request_state": pause.request_state}
    return response


def _can_be_asked(context: Context[Any, Any]) -> bool:
    modes = context.client_capabilities.elicitation if context.client_capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


def _question(request: Json) -> ElicitRequest:
    """The request is in the message, since an embedded elicitation has no `_meta`."""
    return ElicitRequest(params=ElicitRequestFormParams(message=_ASKING + json.dumps(request), requested_schema=_FORM))


def _is_dismissal(response: object) -> bool:
    return isinstance(response, ElicitResult) and response.action == "cancel"


def _heard(request: Json, response: object) -> Answer | None:
    if not isinstance(response, ElicitResult):
        return unpacked({"request": request})
    text, approval = (response.content or {}).get("approval"), None
    if isinstance(text, str) and len(text) <= _LONGEST_APPROVAL:
        with suppress(Invalid):
            approval = jsontext.parse(text.encode(errors="replace"))
    approval = approval if isinstance(approval, dict) else None
    return unpacked({"request": request, "approval": approval, "declined": response.action == "decline"})
