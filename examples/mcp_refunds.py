"""A guarded tool in an MCP server, and a client that starts it.

Run it once, and it pauses for approval. Run it again with `approve`, and it finishes the same run.
"""

import asyncio
import os
import secrets
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer
from mcp.server.request_state import RequestStateSecurity
from mcp_types import ElicitResult, InputRequiredResult

import tallystick
from tallystick.hooks.mcp import Effect, answer, guarded, pending

refunds = {}  # Stands for the payment system.
refund = tallystick.Action(
    "refund",
    commit=lambda request: refunds.setdefault(request.idempotency_key, request.proposal),
    observe=lambda request: refunds.get(request.idempotency_key),
    policy=lambda request: 0 < request.proposal["cents"] <= 100_000,
    approval=lambda request: request.proposal["cents"] > 5000,
)


def serve():
    recorder, key = tallystick.Recorder(), Path("state.key")
    if not key.exists():  # With a key that outlives the process, so does a pause.
        key.touch(0o600)
        key.write_text(secrets.token_hex(32))
    security = RequestStateSecurity(keys=[key.read_text()], ttl=refund.approval_lifetime)
    server = MCPServer("shop", request_state_security=security)

    @server.tool()
    @guarded(refund, run=lambda context: recorder.run("refunds", tenant="shop-1", caller="clerk-7"))
    def refund_order(order: str, cents: int) -> Effect:
        """Refunds an order."""
        return Effect(resource=order, proposal={"cents": cents})

    server.run()


async def decline(context, question):
    """Having a callback tells the server that this client can be asked. `call` takes the question itself."""
    return ElicitResult(action="decline")


async def call(**again):
    server = StdioServerParameters(command=sys.executable, args=[__file__, "serve"], env=dict(os.environ))
    async with Client(server, elicitation_callback=decline) as client:
        arguments = {"order": "order-456", "cents": 25_000}
        return await client.session.call_tool("refund_order", arguments, allow_input_required=True, **again)


saved = Path("paused.json")
if "serve" in sys.argv:
    serve()
elif "approve" not in sys.argv:
    pause = asyncio.run(call())
    saved.write_text(pause.model_dump_json(by_alias=True))
    print(pending(pause)[0]["resource"], "awaits approval")
else:
    pause = InputRequiredResult.model_validate_json(saved.read_text())
    [request] = pending(pause)
    approval = tallystick.Approver().approve(request, by="lead-2")
    print(asyncio.run(call(**answer(pause, (request, approval)))).structured_content)
