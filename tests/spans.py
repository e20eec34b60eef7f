"""Traces written by hand, encoded by OpenTelemetry's own classes."""

import io
import json
import os

from opentelemetry.proto.trace.v1.trace_pb2 import Span

from tallystick import Pseudonyms
from tallystick.otel.projection import Projector
from tallystick.otel.requests import shares_of

from span_traffic import attributes_of, request_of

START = 1_790_000_000 * 10**9
AGENT = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "refunds"}


def chat(taken=100, given=10, **more):
    usage = {"gen_ai.usage.input_tokens": taken, "gen_ai.usage.output_tokens": given} if taken else {}
    named = {key.replace("_", "."): value for key, value in more.items()}
    return {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o-mini"} | usage | named


def tool(name="lookup", call=None):
    return {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name} | (
        {"gen_ai.tool.call.id": call} if call else {}
    )


class Trace:
    def __init__(self):
        self.id, self.spans = os.urandom(16), []

    def add(self, attributes=None, under=None, *, at=(0, 1000), scope="framework", failed=False, **more):
        """`at` is in milliseconds. Returns the span's id."""
        span = Span(
            trace_id=self.id,
            span_id=os.urandom(8),
            parent_span_id=under,
            start_time_unix_nano=START + at[0] * 10**6,
            end_time_unix_nano=START + at[1] * 10**6,
            attributes=attributes_of(attributes or {}),
            **({"status": {"code": 2}} if failed else {}) | more,
        )
        self.spans.append((scope, span))
        return span.span_id

    def request(self, resource=None):
        return request_of(self.spans, resource)

    def body(self, resource=None):
        return self.request(resource).SerializeToString()


def a_file(body, name="spans.pb"):
    file = io.BytesIO(body)
    file.name = name
    return file


def a_span_record():
    trace = Trace()
    trace.add(chat(user_id="user-1", session_id="s", gen_ai_system="openai") | {"gen_ai.response.id": "r"}, b"12345678")
    return projected(trace.body(), tenant="shop-1")[0]


def projected(body, *, in_protobuf=True, tenant=None):
    projector = Projector(Pseudonyms(b"s" * 16), tenant)
    return [record for share in shares_of(body, in_protobuf=in_protobuf) for record in share.records(projector)]


def counts(run):
    return run.model_calls, run.input_tokens, run.output_tokens, run.tool_calls, run.tool_errors


def assert_as_expected(folder, runs):
    """`runs` as `runs --json` prints them, against a capture's expected.json."""
    expected = json.loads((folder / "expected.json").read_text())["traces"]
    assert sorted(run["trace_id"] for run in runs) == sorted(expected)
    for run in runs:
        truth = expected[run["trace_id"]]
        for name in ("model_calls", "input_tokens", "output_tokens"):
            assert run[name] == truth[name]
        assert run["tool_calls"] == len(truth["tool_calls"])
        assert run["tool_errors"] == sum(call["status"] == "error" for call in truth["tool_calls"])
        assert run["stop_reason"] == {"completed": "completed", "raised": "internal_error"}[truth["run_outcome"]]
        cached = truth["cached_input_tokens"]
        micro_dollars = (truth["input_tokens"] - cached) * 0.15 + cached * 0.075 + truth["output_tokens"] * 0.6
        assert abs(run["cost_usd"] - micro_dollars / 10**6) < 1e-12
        assert (run["workflow"], run["complete"], run["accepted"], run["ok"]) == ("refund_agent", False, False, True)
