"""A guarded tool in an MCP server, called by the real client."""

import asyncio
import json
from types import SimpleNamespace

import pytest
from mcp import Client, MCPError
from mcp.server.mcpserver import MCPServer
from mcp_types import ElicitResult, ErrorData

from tallystick.hooks.mcp import answer, guarded, pending

from frameworks import refund_order
from payments import WHO, assert_sound, raising

LARGE = {"order": "large", "cents": 9000}


@pytest.fixture
def talk(recorder, payments):
    def talking(conversation, *, action=None, who=WHO, **client_options):
        server = MCPServer("shop")
        action = action or payments.action(approval=lambda request: request.proposal["cents"] > 5000)
        server.tool()(guarded(action, run=lambda _: recorder.run("refunds", **who))(refund_order))

        async def connected():
            async with Client(server, **{"elicitation_callback": raising(AssertionError)} | client_options) as client:
                return await conversation(client)

        return asyncio.run(connected())

    return talking


def call(client, arguments=LARGE, **more):
    return client.session.call_tool("refund_order", arguments, allow_input_required=True, **more)


def the_run(log):
    [run] = log.runs()
    assert_sound(log, SimpleNamespace(id=run.run_id))
    return run


def get_interaction_outcomes(log):
    events = [event for _, event in log.show(the_run(log).run_id).events]
    return [event["outcome"] for event in events if event["event_name"] == "agent.human.interaction"]


def test_a_client_sees_only_the_functions_arguments_and_pays_once(talk, recorder, payments):
    async def conversation(client):
        [tool] = (await client.list_tools()).tools
        assert (tool.description, list(tool.input_schema["properties"])) == ("Refunds an order.", ["order", "cents"])
        return [await call(client, {"order": "small", "key": key, "tallystick_context": key}) for key in "ab"]

    with recorder.run("refunds", tenant="the-servers-own") as outer:
        results = talk(conversation)
    assert [(each.is_error, each.structured_content["repeated"]) for each in results] == [(False, False), (False, True)]
    assert (len(payments.paid), outer._allowance.steps) == (1, 0)


def test_unknown_is_an_error_result_with_no_word_of_the_targets(talk, payments):
    result = talk(call, action=payments.action(commit=raising(OSError("card 4242")), timeout=0.1))
    assert (result.is_error, result.structured_content["status"]) == (True, "unknown")
    assert "Do not try another way" in result.content[0].text
    assert "4242" not in result.model_dump_json()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("said", ["approve", "reject", None])
def test_the_clients_callback_answers(talk, own_log, payments, approver, mode, said):
    async def ask(_, question):
        [request] = pending(question)
        return answer(question, (request, said and getattr(approver, said)(request, by="lead")))

    talk(lambda client: client.call_tool("refund_order", LARGE), mode=mode, elicitation_callback=ask)
    expected = ("completed", 1) if said == "approve" else ("approval_rejected", 0)
    assert (the_run(own_log).stop_reason, len(payments.paid)) == expected


@pytest.mark.parametrize(
    "given", [True, "yes", "[]", '{"decision": "approved"}', "[" * 9999, "x" * 99_999], ids=range(6)
)
def test_accepting_the_form_is_no_approval(talk, own_log, payments, given):
    async def ask(*_):
        return ElicitResult(action="accept", content={"approval": given})

    result = talk(lambda client: client.call_tool("refund_order", LARGE), elicitation_callback=ask)
    assert (result.structured_content["code"], payments.paid) == ("SIGNED_APPROVAL_REQUIRED", [])
    assert the_run(own_log).status == "ended"


def test_a_client_that_cannot_be_asked_is_refused(talk, own_log, payments):
    assert talk(call, elicitation_callback=None).structured_content["code"] == "SIGNED_APPROVAL_REQUIRED"
    assert (the_run(own_log).status, payments.paid) == ("ended", [])


def test_an_older_client_that_fails_to_answer_ends_the_run(talk, own_log):
    async def ask(*_):
        return ErrorData(code=-32603, message="nobody is there")

    async def conversation(client):
        with pytest.raises(MCPError):
            await client.call_tool("refund_order", LARGE)

    talk(conversation, mode="legacy", elicitation_callback=ask)
    assert (the_run(own_log).stop_reason, get_interaction_outcomes(own_log)) == ("cancelled", ["requested"])


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize(
    ("action", "stop_reason", "outcomes"),
    [("cancel", "cancelled", ["requested"]), ("decline", "approval_rejected", ["requested", "rejected"])],
)
def test_only_decline_is_logged_as_a_rejection(talk, own_log, payments, mode, action, stop_reason, outcomes):
    async def answer_dialog(*_):
        return ElicitResult(action=action)

    result = talk(lambda client: client.call_tool("refund_order", LARGE), mode=mode, elicitation_callback=answer_dialog)
    assert (result.structured_content["status"], result.structured_content["reason"]) == ("refused", stop_reason)
    assert (the_run(own_log).stop_reason, get_interaction_outcomes(own_log)) == (stop_reason, outcomes)
    assert payments.paid == []


def test_a_client_cannot_edit_the_state_or_the_arguments_and_can_only_repeat(talk, own_log, payments, approver):
    async def conversation(client):
        pause = await call(client)
        [request] = pending(pause)
        again = answer(pause, (request, approver.approve(request, by="lead")))
        for arguments, more in ((LARGE | {"cents": 99_000}, {}), (LARGE, {"request_state": json.dumps(request)})):
            with pytest.raises(MCPError, match="requestState"):
                await call(client, arguments, **again | more)
        [unanswered] = pending(await call(client, request_state=pause.request_state))
        assert (unanswered["approval_id"], payments.paid) == (request["approval_id"], [])
        return request, await asyncio.gather(call(client, **again), call(client, **again))

    request, results = talk(conversation)
    assert (sorted(each.structured_content["repeated"] for each in results), len(payments.paid)) == ([False, True], 1)
    assert assert_sound(own_log, SimpleNamespace(id=request["run_id"])).accepted
