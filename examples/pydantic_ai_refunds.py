"""A guarded tool in pydantic-ai, with a scripted model.

Run it once, and it pauses for approval. Run it again with `approve`, and it finishes the same run.
"""

import sys
from pathlib import Path

import pydantic_ai
from pydantic import TypeAdapter
from pydantic_ai import Agent, DeferredToolRequests, ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

import tallystick
from tallystick.hooks.pydantic_ai import Effect, answer, guarded, pending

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


def model(messages, _):
    if len(messages) == 1:
        return ModelResponse([ToolCallPart("refund_order", {"order": "order-456", "cents": 25_000})])
    return ModelResponse([TextPart(str(messages[-1].parts[0].content))])


pydantic_ai.BANNER_ENABLED = False  # And with it, the check for a newer version.
agent = Agent(FunctionModel(model), tools=[refund_order], output_type=[str, DeferredToolRequests])
saved, serialiser = Path("paused.json"), TypeAdapter(tuple[list[ModelMessage], DeferredToolRequests])
recorder = tallystick.Recorder()

if "approve" not in sys.argv:
    with recorder.run("refunds", tenant="shop-1", caller="clerk-7"):
        result = agent.run_sync("Refund order 456.")
    saved.write_bytes(serialiser.dump_json((result.all_messages(), result.output)))
    print(pending(result)[0]["resource"], "awaits approval")
else:
    history, pause = serialiser.validate_json(saved.read_bytes())
    [request] = pending(pause)
    approval = tallystick.Approver().approve(request, by="lead-2")
    with recorder.resume(request):
        print(agent.run_sync(message_history=history, deferred_tool_results=answer(pause, (request, approval))).output)
