"""A call counts once and a run ends rightly, in whatever order and grouping its spans arrive."""

import random

import pytest

from span_traffic import request_of
from spans import AGENT, Trace, a_file, chat, counts, tool


@pytest.fixture
def trace():
    return Trace()


@pytest.fixture
def judged(log, trace):
    def judge():
        """Each span in a request of its own, in five orders that must agree."""
        verdicts = []
        for seed in range(5):
            trace_id = random.Random(seed).randbytes(16)
            for scope, span in random.Random(seed).sample(trace.spans, len(trace.spans)):
                span.trace_id = trace_id
                log.ingest(a_file(request_of([(scope, span)]).SerializeToString()))
            verdicts += [run for run in log.runs() if run.trace_id == trace_id.hex()] or [None]
        assert len({run and (counts(run), run.stop_reason, run.cost, run.workflow) for run in verdicts}) == 1
        assert log.audit().findings == []
        return verdicts[0]

    return judge


def answered(response, *tokens):
    return chat(*tokens) | {"gen_ai.response.id": response}


def test_parents_that_repeat_their_childrens_tokens(trace, judged):
    cumulative = {"gen_ai.usage.input_tokens": 9999, "gen_ai.request.model": "gpt-4o-mini"}
    inner = trace.add(AGENT | cumulative, trace.add(AGENT | cumulative))
    cycle = trace.add({"gen_ai.operation.name": "execute_event_loop_cycle"} | cumulative, inner)
    trace.add(chat(), cycle, at=(0, 10)), trace.add(chat(), cycle, at=(10, 20))
    assert counts(judged()) == (2, 200, 20, 0, 0)


def test_a_call_nested_in_itself_with_other_spans_between(trace, judged):
    outer = trace.add({"openinference.span.kind": "LLM", "llm.token_count.prompt": 100}, trace.add(AGENT))
    trace.add(chat(), trace.add({"http.method": "POST"}, trace.add(chat(), outer, scope="client")), scope="gateway")
    assert counts(judged()) == (1, 100, 10, 0, 0)


def test_only_the_outer_copy_has_the_usage(trace, judged):
    trace.add(chat(0), trace.add(chat()), scope="client")
    run = judged()
    assert (counts(run), run.unpriced_calls) == ((1, 100, 10, 0, 0), 0)


def test_a_wrapper_around_a_failed_attempt_and_its_retry(trace, judged):
    outer = trace.add(chat())
    trace.add(chat(0), outer, at=(0, 10), failed=True), trace.add(chat(), outer, at=(10, 20))
    assert counts(judged()) == (2, 100, 10, 0, 0)


def test_a_model_call_inside_a_tool_inside_a_model_call_is_another(trace, judged):
    trace.add(chat(7, 1), trace.add(AGENT, trace.add(tool(), trace.add(chat()))))
    assert counts(judged()) == (2, 107, 11, 1, 0)


def test_copies_side_by_side(trace, judged):
    root = trace.add(AGENT)
    trace.add(answered("a"), root, at=(0, 10)), trace.add(answered("a"), root, at=(50, 60), scope="client")
    trace.add(answered("b"), root, at=(100, 110)), trace.add(answered("b", 0), root, at=(101, 109))
    for scope in ("framework", "client", "proxy") * 3:  # Three calls at once, each seen three times.
        trace.add(chat(5, 1), root, at=(200, 210), scope=scope)
    assert counts(judged()) == (5, 215, 23, 0, 0)


def test_calls_that_only_look_alike(trace, judged):
    root = trace.add(AGENT)
    trace.add(answered("always"), root, at=(0, 10)), trace.add(answered("always"), root, at=(10, 20))
    trace.add(chat(), root, at=(30, 40)), trace.add(chat(), root, at=(30, 40))
    trace.add(answered("a"), root, at=(50, 60)), trace.add(answered("b"), root, at=(50, 60), scope="client")
    trace.add(chat(), root, at=(70, 80), scope="client")
    for turn in (100, 200):
        trace.add(tool(call="call_1"), root, at=(turn, turn + 9))
    assert counts(judged()) == (7, 700, 70, 2, 0)


def test_a_tool_reported_twice_and_a_tool_that_calls_another(trace, judged):
    root = trace.add(AGENT)
    trace.add(tool("refund"), trace.add(tool("refund", "1"), root), scope="server", failed=True)
    trace.add(tool("lookup"), trace.add(tool("plan"), root))
    trace.add(tool("mail") | {"gen_ai.tool.status": "error"}, root)
    run = judged()
    assert (counts(run), run.stop_reason) == ((0, 0, 0, 4, 2), "completed")


def test_an_embedding_has_a_cost_and_is_no_model_call(trace, judged):
    embedding = {"gen_ai.operation.name": "embeddings", "gen_ai.request.model": "text-embedding-3-small"}
    trace.add(embedding | {"gen_ai.system": "openai", "gen_ai.usage.input_tokens": 10**6}, trace.add(AGENT))
    run = judged()
    assert (counts(run), float(run.cost)) == ((0, 0, 0, 0, 0), 0.02)


def test_parents_in_a_circle(trace, judged):
    first = trace.add(chat())
    trace.spans[0][1].parent_span_id = trace.add(chat(), trace.add({}, first))
    run = judged()
    assert (counts(run), run.stop_reason) == ((1, 100, 10, 0, 0), None)


@pytest.mark.parametrize(
    "attributes", [AGENT | {"gen_ai.operation.name": name} for name in ("create_agent", "embeddings")] + [{}]
)
def test_a_trace_with_no_agent_model_or_tool_is_no_run(attributes, trace, judged, log):
    trace.add({}, trace.add(attributes))
    assert (judged(), log.sli()["runs"]) == (None, 0)


def test_a_run_is_under_way_until_its_root_comes(trace, judged):
    trace.add(chat(), b"not sent")
    trace.add(AGENT, b"not sent")
    assert judged().stop_reason is None


@pytest.mark.parametrize(("attributes", "flags"), [(AGENT, 0), ({}, 0x300)])
def test_a_root_that_is_in_another_system(attributes, flags, trace, judged):
    trace.add(chat(), trace.add(attributes, b"not sent", flags=flags))
    assert judged().stop_reason == "completed"


def test_with_no_agent_the_root_decides_and_the_service_names_it(trace, judged):
    trace.add(chat(), trace.add({"error.type": "openai.APITimeoutError"}, failed=True))
    run = judged()
    assert (run.stop_reason, run.workflow) == ("timeout_exhausted", "shop")


def test_an_agent_that_fails_under_spans_that_say_ok(trace, judged):
    outer = trace.add({"openinference.span.kind": "AGENT"}, trace.add({"http.route": "/"}))
    trace.add(AGENT, outer, failed=True)
    run = judged()
    assert (run.stop_reason, run.workflow) == ("internal_error", "refunds")


def test_an_agent_that_gets_over_anothers_failure(trace, judged):
    root = trace.add(AGENT)
    trace.add(AGENT | {"gen_ai.agent.name": "helper"}, root, at=(1, 5), failed=True), trace.add(chat(), root, at=(5, 9))
    run = judged()
    assert (run.stop_reason, run.workflow) == ("completed", "refunds")


def test_an_agent_that_gets_over_anothers_failure_at_the_very_end(trace, judged):
    trace.add(AGENT | {"gen_ai.agent.name": "judge"}, trace.add(AGENT), at=(1, 999), failed=True)
    assert judged().stop_reason == "completed"


def test_a_graph_with_no_agent_that_fails_under_a_request(trace, judged):
    trace.add(chat(), trace.add({"openinference.span.kind": "CHAIN"}, trace.add({"http.route": "/"}), failed=True))
    assert judged().stop_reason == "internal_error"


def test_calls_that_are_made_while_another_is_streaming(trace, judged):
    streaming = trace.add(answered("a"), trace.add(AGENT))
    trace.add(chat(7, 1), trace.add(AGENT, streaming)), trace.add(answered("b", 5, 1), streaming)
    assert counts(judged()) == (3, 112, 12, 0, 0)


def test_a_copy_with_no_usage(trace, judged):
    root = trace.add({})
    trace.add(chat(0), root, at=(0, 67), failed=True), trace.add(chat(0), root, at=(3, 50), scope="client", failed=True)
    trace.add(chat(0), root, at=(100, 200)), trace.add(chat(), root, at=(101, 199), scope="client")
    trace.add(chat(), root, at=(300, 900)), trace.add(chat(0), root, at=(400, 410), scope="client")
    assert counts(judged()) == (4, 200, 20, 0, 0)


def test_parallel_agents_whose_model_reuses_an_id(trace, judged):
    root = trace.add(AGENT)
    for _ in range(3):
        trace.add(tool(call="call_0"), trace.add(AGENT, root))
    assert counts(judged()) == (0, 0, 0, 3, 0)


def test_a_pause_is_no_error_and_a_summary_is_no_call(trace, judged):
    root = trace.add(AGENT)
    trace.add(tool() | {"error.type": "langgraph.errors.GraphInterrupt"}, root, failed=True)
    trace.add(tool("(merged tools)"), root)
    assert counts(judged()) == (0, 0, 0, 1, 0)
