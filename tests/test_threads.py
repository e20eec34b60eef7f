"""Which run a thread, or a job in a thread, belongs to."""

import asyncio
import queue
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial

import anyio
import pytest

from tallystick import current_run

from frameworks import FRAMEWORKS, in_a_new_loop
from payments import assert_sound


@pytest.fixture(params=["default", "inherited"])
def _thread_context(request, monkeypatch):
    """With "inherited", every thread runs in a copy of its starter's context, as under `thread_inherit_context`."""
    if request.param == "inherited":
        start = threading.Thread.start

        def start_in_copied_context(thread):
            thread.run = partial(copy_context().run, thread.run)
            start(thread)

        monkeypatch.setattr(threading.Thread, "start", start_in_copied_context)


pytestmark = pytest.mark.usefixtures("_thread_context")


def call_in_thread(function):
    results = queue.Queue()
    thread = threading.Thread(target=lambda: results.put(function()))
    thread.start()
    thread.join()
    return results.get_nowait()


async def get_run():
    return current_run()


@contextmanager
def run_background_loop():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@pytest.mark.parametrize(
    "look_up",
    [current_run, lambda: copy_context().run(current_run), lambda: asyncio.run(get_run())],
    ids=["direct", "copied_context", "event_loop"],
)
def test_thread_does_not_inherit_the_run(recorder, look_up):
    with recorder.run("refunds") as run, run.tool("lookup"):
        assert call_in_thread(look_up) is None
        assert current_run() is run


def test_thread_has_no_run_after_its_own_run_ends(recorder):
    def run_own_job():
        with recorder.run("refunds", tenant="b") as run:
            is_current = current_run() is run
        return is_current, current_run(), asyncio.run(asyncio.to_thread(current_run))

    with recorder.run("refunds", tenant="a"):
        assert call_in_thread(run_own_job) == (True, None, None)


def test_executor_worker_does_not_keep_the_run_that_started_it(recorder):
    with ThreadPoolExecutor(1) as pool, recorder.run("refunds", tenant="a") as first:
        assert pool.submit(copy_context().run, current_run).result() is first
        with recorder.run("refunds", tenant="b") as second:
            context = copy_context()
            assert pool.submit(lambda: context.run(current_run)).result() is second
            assert pool.submit(current_run).result() is None


def test_done_callback_does_not_get_the_run_that_started_the_worker(recorder):
    may_finish, results = threading.Event(), queue.Queue()
    with ThreadPoolExecutor(1) as pool, recorder.run("refunds"):
        pool.submit(copy_context().run, may_finish.wait).add_done_callback(lambda _: results.put(current_run()))
        may_finish.set()
        assert results.get(timeout=60) is None


@pytest.mark.parametrize("to_thread", [asyncio.to_thread, anyio.to_thread.run_sync], ids=["asyncio", "anyio"])
def test_job_with_a_copied_context_gets_the_submitting_run(recorder, to_thread):
    async def handle_request(tenant):
        async with recorder.run("refunds", tenant=tenant) as run:
            return [await to_thread(current_run) for _ in range(3)] == [run] * 3

    async def handle_requests():
        return await asyncio.gather(*map(handle_request, "abc"))

    assert asyncio.run(handle_requests()) == [True] * 3


def test_coroutine_on_a_background_loop_gets_the_submitting_run(recorder):
    with recorder.run("refunds", tenant="a"), run_background_loop() as loop, recorder.run("refunds", tenant="b") as run:
        assert asyncio.run_coroutine_threadsafe(get_run(), loop).result() is run


def test_bound_function_records_under_the_tool_that_bound_it(recorder, own_log):
    def record_step():
        with current_run().tool("inner"):
            pass

    with recorder.run("refunds") as run, run.tool("outer"):
        call_in_thread(run.bind(record_step))
    assert [depth for depth, event in own_log.show(run.id).events if event.get("agent.tool.id") == "inner"] == [2]
    assert_sound(own_log, run)


def test_bound_coroutine_function_gets_the_run(recorder):
    with recorder.run("refunds") as run:
        assert call_in_thread(lambda: asyncio.run(run.bind(get_run)())) is run


@pytest.mark.parametrize("is_async", [False, True])
def test_callback_of_an_awaited_effect_gets_the_run(recorder, payments, is_async):
    runs = []

    def check_policy(_):
        runs.append(current_run())
        return True

    async def check_policy_async(request):
        return check_policy(request)

    async def pay():
        async with recorder.run("refunds") as run:
            action = payments.action(policy=check_policy_async if is_async else check_policy)
            await run.effect(action, resource=1, proposal=1)
        return run

    assert {asyncio.run(pay())} == set(runs)


@pytest.mark.parametrize("use_async", [False, True])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_guarded_tool_pays_in_the_current_run(recorder, own_log, payments, tmp_path, framework, use_async):
    script = [[{"order": "1"}, {"order": "2"}]]
    agent = FRAMEWORKS[framework](tmp_path, payments.action(), script, use_async=use_async)
    with recorder.run("refunds") as run:
        agent.start()
    assert len(assert_sound(own_log, run).effects) == 2


def call_pydantic_ai_tool(tool, *, stream=False):
    from pydantic_ai import Agent
    from pydantic_ai.models.test import TestModel

    agent = Agent(TestModel(), tools=[tool])
    in_a_new_loop(lambda: agent.run_stream_sync("Go.").get_output() if stream else agent.run_sync("Go."))


def call_openai_agents_tool(tool):
    from agents import Agent, Runner, function_tool
    from agents.testing import ScriptedModel, assistant_message, function_call

    model = ScriptedModel([[function_call(tool.__name__, {}, call_id="1")], [assistant_message("Bye.")]])
    asyncio.run(Runner.run(Agent(name="clerk", model=model, tools=[function_tool(tool)]), "Go."))


def call_langgraph_tool(tool, *, use_async=False):
    from langchain_core.messages import AIMessage
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode

    graph = StateGraph(MessagesState).add_node("tools", ToolNode([tool])).set_entry_point("tools").compile()
    state = {"messages": AIMessage("", tool_calls=[{"name": tool.__name__, "args": {}, "id": "1"}])}
    return asyncio.run(graph.ainvoke(state)) if use_async else graph.invoke(state)


def call_mcp_tool(tool):
    from mcp import Client
    from mcp.server.mcpserver import MCPServer

    async def call_tool():
        async with Client(server) as client:
            await client.call_tool(tool.__name__, {})

    server = MCPServer("shop")
    server.tool()(tool)
    asyncio.run(call_tool())


@pytest.mark.parametrize(
    "call_tool",
    [
        call_pydantic_ai_tool,
        partial(call_pydantic_ai_tool, stream=True),
        call_openai_agents_tool,
        call_langgraph_tool,
        partial(call_langgraph_tool, use_async=True),
        call_mcp_tool,
    ],
)
def test_unguarded_sync_tool_gets_the_current_run(recorder, call_tool):
    runs = []

    def look_up() -> str:
        """Looks up an order."""
        runs.append(current_run())
        return "found"

    with recorder.run("refunds") as run:
        call_tool(look_up)
    assert runs == [run]


@pytest.mark.parametrize(("options", "expected"), [("", "True True False"), ("follow_threads=True", "True False True")])
def test_only_follow_threads_patches_the_executor(options, expected):
    script = f"""
from concurrent.futures import ThreadPoolExecutor
from threading import Thread
from tallystick import current_run
from tallystick.testing import MemoryRecorder

start, submit = Thread.start, ThreadPoolExecutor.submit
with ThreadPoolExecutor(1) as pool, MemoryRecorder({options}).run("refunds") as run:
    print(Thread.start is start, ThreadPoolExecutor.submit is submit, pool.submit(current_run).result() is run)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == expected


def test_inherited_context_is_cleared_when_the_thread_starts():
    """Before 3.14, the script raises the audit event and enters the context as `Thread.start` does since."""
    script = """
import asyncio, contextvars, sys, threading
from tallystick import current_run
from tallystick.agent import context, jobs
from tallystick.testing import MemoryRecorder

def submit_job():
    print(asyncio.run(asyncio.to_thread(current_run)))

with MemoryRecorder().run("refunds"):
    thread = threading.Thread(target=submit_job)
    if sys.version_info < (3, 14):
        jobs.clear_in_new_threads(context._scope)
        thread._context = contextvars.copy_context()
        thread.run = lambda: thread._context.run(submit_job)
        sys.audit("_thread.start_joinable_thread", thread._bootstrap, 0, None)
    thread.start()
    thread.join()
"""
    command = [sys.executable, "-X", "thread_inherit_context=1", "-c", script]
    assert subprocess.check_output(command, text=True) == "None\n"
