"""A guarded tool in the OpenAI Agents SDK, with a scripted model.

Run it once, and it pauses for approval. Run it again with `approve`, and it finishes the same run.
"""

import asyncio
import json
import sys
from pathlib import Path

from agents import Agent, Runner, RunState, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

import tallystick
from tallystick.hooks.openai_agents import Effect, answer, guarded, pending

refunds = {}  # Stands for the payment system.
refund = tallystick.Action(
    "refund",
    commit=lambda request: refunds.setdefault(request.idempotency_key, request.proposal),
    observe=lambda request: refunds.get(request.idempotency_key),
    policy=lambda request: 0 < request.proposal["cents"] <= 100_000,
    approval=lambda request: request.proposal["cents"] > 5000,
)


@guarded(refund)
def refund_order(order: str, cents: int) -> Effect:
    """Refunds an order."""
    return Effect(resource=order, proposal={"cents": cents})


def model(call):
    if len(call.input) == 1:
        return [function_call("refund_order", {"order": "order-456", "cents": 25_000}, call_id="1")]
    return [assistant_message(call.input[-1]["output"])]


set_tracing_disabled(True)
agent = Agent(name="clerk", model=ScriptedModel([ModelStep.respond(model)]), tools=[refund_order])
saved, recorder = Path("paused.json"), tallystick.Recorder()


async def start():
    async with recorder.run("refunds", tenant="shop-1", caller="clerk-7"):
        result = await Runner.run(agent, "Refund order 456.")
    saved.write_text(json.dumps([result.to_state().to_string(), pending(result)]))
    print(pending(result)[0]["resource"], "awaits approval")


async def approve():
    text, [request] = json.loads(saved.read_text())
    pause, approval = await RunState.from_string(agent, text), tallystick.Approver().approve(request, by="lead-2")
    async with recorder.resume(request):
        print((await Runner.run(agent, answer(pause, (request, approval)))).final_output)


asyncio.run(approve() if "approve" in sys.argv else start())
