"""Real frameworks with a scripted model. Each run is two model calls of 100 and 10 tokens, with one tool between."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

QUIET = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "no_proxy": "*", "PYDANTIC_AI_NO_BANNER": "1"}
QUIET |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1", "DO_NOT_TRACK": "1"}
QUIET |= {"OPENAI_AGENTS_DISABLE_TRACING": "0"}  # It must make spans. `openai_agents` takes its exporter away.


class _Model(BaseHTTPRequestHandler):
    def do_POST(self):
        messages = json.loads(self.rfile.read(int(self.headers["content-length"])))["messages"]
        call = {"id": "call_1", "type": "function", "function": {"name": "lookup", "arguments": '{"order": "CANARY"}'}}
        is_last = messages[-1]["role"] == "tool"
        message = {"role": "assistant"} | (
            {"content": "CANARY"} if is_last else {"content": None, "tool_calls": [call]}
        )
        body = {"id": f"chatcmpl-{len(messages)}", "object": "chat.completion", "created": 1, "model": "gpt-4o-mini"}
        body["choices"] = [{"index": 0, "message": message, "finish_reason": "stop" if is_last else "tool_calls"}]
        body["usage"] = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def scripted_model():
    with ThreadingHTTPServer(("127.0.0.1", 0), _Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def pydantic_ai(url, lookup):
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(base_url=url, api_key="CANARY"))
    return lambda: Agent(model, name="refunds", instructions="CANARY", tools=[lookup]).run_sync("CANARY")


def openai_agents(url, lookup):
    import agents
    import openai

    agents.set_trace_processors([])  # Its own exporter goes to OpenAI.
    model = agents.OpenAIChatCompletionsModel("gpt-4o-mini", openai.AsyncOpenAI(base_url=url, api_key="CANARY"))
    tools = [agents.function_tool(lookup, failure_error_function=None)]
    return lambda: agents.Runner.run_sync(
        agents.Agent("refunds", instructions="CANARY", model=model, tools=tools), "CANARY"
    )


def langgraph(_, lookup):
    from langchain_core.language_models import GenericFakeChatModel
    from langchain_core.messages import AIMessage
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    def think(state):
        calls = [] if len(state["messages"]) > 1 else [{"name": "lookup", "args": {"order": "CANARY"}, "id": "1"}]
        usage = {"input_tokens": 100, "output_tokens": 10, "total_tokens": 110}
        model = GenericFakeChatModel(messages=iter([AIMessage("CANARY", tool_calls=calls, usage_metadata=usage)]))
        return {"messages": [model.invoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node("think", think).add_node("tools", ToolNode([lookup]))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    return lambda: graph.compile().invoke({"messages": ["CANARY"]})
