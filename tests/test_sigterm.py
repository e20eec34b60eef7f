"""SIGTERM loses no buffered step, and ends the process as it would without a `Recorder`."""

import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest

from tallystick import Recorder

PRELUDE = """
import asyncio, multiprocessing, os, signal, sys, threading, time
from signal import SIG_DFL, SIG_IGN, SIGTERM
from tallystick import Recorder
from tallystick.delivery import courier, sigterm

courier._LINGER_SECONDS = 600
sigterm._TIMEOUT_SECONDS = 50  # Under load, the default would send the steps to the spool.

def record_steps(recorder):
    run = recorder.run("refunds").__enter__()
    for _ in range(5):
        with run.inference("model"):
            pass

def send_sigterm():
    os.kill(os.getpid(), SIGTERM)
"""
KILLED = -signal.SIGTERM


def run_script(script, home, **settings):
    environment = os.environ | {"TALLYSTICK_HOME": str(home), "PYTHONWARNINGS": "ignore"} | settings
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert "Traceback" not in process.stderr
    assert "Exception ignored" not in process.stderr
    return process.returncode


def count_model_calls(log):
    return [run.model_calls for run in log.runs()]


SCRIPTS = {
    "default": (KILLED, "record_steps(Recorder()); send_sigterm()"),
    "ignored": (7, "signal.signal(SIGTERM, SIG_IGN); record_steps(Recorder()); send_sigterm(); sys.exit(7)"),
    "handler_before": (7, "signal.signal(SIGTERM, lambda *_: os._exit(7)); record_steps(Recorder()); send_sigterm()"),
    "handler_after": (
        7,
        "recorder = Recorder(); signal.signal(SIGTERM, lambda *_: os._exit(7)); record_steps(recorder); send_sigterm()",
    ),
    "handler_that_raises": (
        7,
        "signal.signal(SIGTERM, lambda *_: sys.exit(7)); record_steps(Recorder()); send_sigterm()",
    ),
    "handler_that_chains": (
        7,
        """
        record_steps(Recorder())
        previous = signal.signal(SIGTERM, lambda *arguments: callable(previous) and previous(*arguments))
        send_sigterm()
        os._exit(7)
        """,
    ),
    "handler_that_chains_or_restores_the_default": (
        KILLED,
        """
        def handle_sigterm(*arguments):
            if callable(previous):
                previous(*arguments)
            else:
                signal.signal(SIGTERM, SIG_DFL)
                send_sigterm()

        recorder = Recorder()
        previous = signal.signal(SIGTERM, handle_sigterm)
        record_steps(recorder)
        send_sigterm()
        """,
    ),
    "handler_only_in_place_of_the_default": (
        7,
        """
        record_steps(Recorder())
        if signal.getsignal(SIGTERM) is SIG_DFL:
            signal.signal(SIGTERM, lambda *_: os._exit(7))
        send_sigterm()
        """,
    ),
    "handler_after_the_steps": (
        7,
        "record_steps(Recorder()); signal.signal(SIGTERM, lambda *_: os._exit(7)); send_sigterm()",
    ),
    "default_restored_after_the_steps": (
        KILLED,
        "signal.signal(SIGTERM, print); record_steps(Recorder()); signal.signal(SIGTERM, SIG_DFL); send_sigterm()",
    ),
    "handler_after_and_steps_in_a_thread": (
        7,
        """
        thread = threading.Thread(target=record_steps, args=[Recorder()])
        signal.signal(SIGTERM, lambda *_: os._exit(7))
        thread.start()
        thread.join()
        send_sigterm()
        """,
    ),
    "asyncio_handler": (
        7,
        """
        async def main():
            asyncio.get_running_loop().add_signal_handler(SIGTERM, os._exit, 7)
            record_steps(Recorder())
            send_sigterm()
            await asyncio.sleep(50)
        asyncio.run(main())
        """,
    ),
    "recorder_in_a_thread": (
        KILLED,
        """
        thread = threading.Thread(target=lambda: record_steps(Recorder()))
        thread.start()
        thread.join()
        send_sigterm()
        """,
    ),
    "during_a_write": (
        KILLED,
        """
        record_steps(recorder := Recorder())
        append = recorder._log.append
        recorder._log.append = lambda *records: (send_sigterm(), append(*records))
        recorder.flush()
        os._exit(7)
        """,
    ),
    "forked_child": (
        128 + signal.SIGTERM,
        """
        recorder = Recorder()
        if not os.fork():
            record_steps(recorder)
            send_sigterm()
            os._exit(7)
        sys.exit(128 + os.WTERMSIG(os.wait()[1]))
        """,
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_sigterm_logs_the_steps_and_keeps_the_exit_status(own_log, name):
    expected_status, script = SCRIPTS[name]
    assert (run_script(script, own_log.home), count_model_calls(own_log)) == (expected_status, [5])


@pytest.mark.parametrize("recorder_before_server", ["Recorder()", "None"])
def test_uvicorn_shuts_down_gracefully_and_loses_no_step(own_log, recorder_before_server):
    script = f"""
        import uvicorn
        earlier_recorder = {recorder_before_server}

        async def app(scope, receive, send):
            await receive()
            record_steps(recorder := earlier_recorder or Recorder())
            await send({{"type": "lifespan.startup.complete"}})
            asyncio.get_running_loop().call_later(0.2, send_sigterm)
            await receive()
            record_steps(recorder)
            await send({{"type": "lifespan.shutdown.complete"}})

        uvicorn.run(app, host="127.0.0.1", port=0, lifespan="on")
    """
    assert (run_script(script, own_log.home), count_model_calls(own_log)) == (KILLED, [5, 5])


def test_child_that_is_terminated_as_it_starts_dies(own_log):
    script = """
        recorder = Recorder()
        for _ in range(50):
            if not (child := os.fork()):
                time.sleep(5)
                os._exit(0)
            os.kill(child, SIGTERM)
            assert os.WTERMSIG(os.wait()[1]) == SIGTERM
    """
    assert run_script(script, own_log.home) == 0


@pytest.mark.parametrize("trigger", ["send_sigterm()", "threading.Timer(0.1, send_sigterm).start(); recorder.flush()"])
def test_silent_collector_does_not_delay_the_exit(own_log, tmp_path, trigger):
    """The request's timeout exceeds that of `run_script`."""
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        settings = {
            "TALLYSTICK_URL": f"http://127.0.0.1:{refusing_socket.getsockname()[1]}",
            "TALLYSTICK_SECRET": own_log.secrets.shared.to_text(),
        }
        script = f"""
            from tallystick.delivery import remote
            import socket
            remote._TIMEOUT_SECONDS, sigterm._TIMEOUT_SECONDS = 600, 0.2
            record_steps(recorder := Recorder())
            silent_server = socket.create_server(("127.0.0.1", 0))
            recorder._log._endpoint._port = silent_server.getsockname()[1]
            {trigger}
        """
        assert run_script(script, tmp_path / "agent", **settings) == KILLED
    (own_log.home / "spool").mkdir()
    for path in (tmp_path / "agent").glob("spool/*/*.json"):
        path.rename(own_log.home / "spool" / path.name)
    Recorder(own_log.home).close()
    assert count_model_calls(own_log) == [5]
