"""A guarded tool in LangGraph, with a scripted model.

Run it once, and it pauses for approval. Run it again with `approve`, and it finishes the same run.
"""

import sys

from langchain_core.messages import AIMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

import tallystick
from tallystick.hooks.langgraph import Effect, answer, guarded, pending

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


def model(state):
    if len(state["messages"]) == 1:
        call = {"name": "refund_order", "args": {"order": "order-456", "cents": 25_000}, "id": "1"}
        return {"messages": AIMessage("", tool_calls=[call])}
    return {"messages": AIMessage(state["messages"][-1].content)}


steps = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([refund_order]))
steps.set_entry_point("model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
thread, recorder = {"configurable": {"thread_id": "1"}}, tallystick.Recorder()

with SqliteSaver.from_conn_string("checkpoints.db") as checkpointer:
    graph = steps.compile(checkpointer)
    if "approve" not in sys.argv:
        with recorder.run("refunds", tenant="shop-1", caller="clerk-7"):
            result = graph.invoke({"messages": "Refund order 456."}, thread)
        print(pending(result)[0]["resource"], "awaits approval")
    else:
        pause = graph.get_state(thread)
        [request] = pending(pause)
        approval = tallystick.Approver().approve(request, by="lead-2")
        with recorder.resume(request):
            print(graph.invoke(answer(pause, (request, approval)), thread)["messages"][-1].content)
