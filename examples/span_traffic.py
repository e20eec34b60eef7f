"""Generated OTLP traffic: agent traces with their prompts and results in them, as frameworks send them."""

import json
import random
import time

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span

_KINDS = {bool: "bool_value", int: "int_value", float: "double_value", str: "string_value"}
_MODELS = ("gpt-4o-mini", "gpt-4o", "claude-sonnet-4-5", "gemini-2.5-pro")
_WORDS = "the order was delivered late and the customer would like a refund of what it cost to send".split()  # noqa: SIM905


def attributes_of(mapping):
    return [{"key": key, "value": {_KINDS[type(value)]: value}} for key, value in mapping.items()]


def request_of(scoped, resource=None):
    """`scoped` has each span with the name of its instrumentation."""
    request = ExportTraceServiceRequest()
    group = request.resource_spans.add(resource={"attributes": attributes_of(resource or {"service.name": "shop"})})
    scopes = {}
    for scope, span in scoped:
        if scope not in scopes:
            scopes[scope] = group.scope_spans.add(scope={"name": scope})
        scopes[scope].spans.append(span)
    return request


def as_json(request):
    """OTLP's JSON differs from protobuf's in its ids, which are hex."""
    document = MessageToDict(request, use_integers_for_enums=True)
    for group, written in zip(request.resource_spans, document.get("resourceSpans", ()), strict=True):
        for scope, inner in zip(group.scope_spans, written.get("scopeSpans", ()), strict=True):
            for span, fields in zip(scope.spans, inner.get("spans", ()), strict=True):
                ids = {"traceId": span.trace_id, "spanId": span.span_id, "parentSpanId": span.parent_span_id}
                fields |= {name: value.hex() for name, value in ids.items() if value}
    return json.dumps(document).encode()


class Agents:
    def __init__(self, seed):
        self._chance = random.Random(seed)
        self.model_calls = self.input_tokens = 0

    def spans(self, count, *, at_once=20):
        """Of traces that are under way together. Each root comes last."""
        under_way = [[] for _ in range(at_once)]
        for _ in range(count):
            trace = self._chance.choice(under_way)
            trace += [] if trace else self._trace()[::-1]
            span, tokens = trace.pop()
            self.model_calls += bool(tokens)
            self.input_tokens += tokens
            yield "framework", span

    def _trace(self):
        chance, now = self._chance, time.time_ns()
        trace_id, root, model = chance.randbytes(16), chance.randbytes(8), chance.choice(_MODELS)
        shared = {"user.id": f"user-{chance.randrange(10**5)}", "session.id": chance.randbytes(8).hex()}
        shared["gen_ai.agent.name"] = "refund_agent"

        def span(name, parent, step, steps, attributes):
            times = {"start_time_unix_nano": now + step * 10**6, "end_time_unix_nano": now + (step + steps) * 10**6}
            ids = {"trace_id": trace_id, "span_id": chance.randbytes(8) if parent else root, "parent_span_id": parent}
            stated = shared | {"gen_ai.operation.name": name} | attributes
            return Span(name=name, **ids, **times, attributes=attributes_of(stated))

        spans, turns = [], chance.randrange(1, 6)
        for turn in range(turns):
            tokens = chance.randrange(1100, 9000)
            chat = {
                "gen_ai.provider.name": {"gpt": "openai", "cla": "anthropic", "gem": "google"}[model[:3]],
                "gen_ai.request.model": model,
                "gen_ai.response.model": model,
                "gen_ai.response.id": f"response-{chance.randbytes(12).hex()}",
                "gen_ai.usage.input_tokens": tokens,
                "gen_ai.usage.output_tokens": chance.randrange(10, 400),
                "gen_ai.usage.cache_read.input_tokens": 1024 * bool(turn),
                "gen_ai.input.messages": self._text(150 * (turn + 1)),
                "gen_ai.output.messages": self._text(40),
                "gen_ai.system_instructions": self._text(60),
                "gen_ai.request.temperature": 0.2,
                "server.address": "models.example",
            }
            spans.append((span("chat", root, 2 * turn, 1, chat), tokens))
            if turn < turns - 1:
                tool = {"gen_ai.tool.name": chance.choice(("lookup_order", "issue_refund", "send_mail"))}
                tool |= {"gen_ai.tool.call.id": f"call-{chance.randbytes(8).hex()}"}
                tool |= {"gen_ai.tool.call.arguments": self._text(8), "gen_ai.tool.call.result": self._text(60)}
                spans.append((span("execute_tool", root, 2 * turn + 1, 1, tool), 0))
        return [*spans, (span("invoke_agent", b"", 0, 2 * turns, {"all_messages": self._text(400)}), 0)]

    def _text(self, words):
        return " ".join(self._chance.choices(_WORDS, k=words))
