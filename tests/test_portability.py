"""What an auditor runs works, or names what is missing, on a platform without the POSIX interfaces."""

import json
import subprocess
import sys

import pytest

from forgetting import a_run
from serving import Collector

MISSING_MODULES = ("fcntl", "pwd", "grp", "resource", "termios")
MISSING_ATTRIBUTES = {
    "os": "register_at_fork fork geteuid getuid getegid getgid chown fchown fchmod O_NOFOLLOW O_DIRECTORY O_CLOEXEC "
    "O_NONBLOCK sched_getaffinity killpg",
    "signal": "pthread_sigmask SIGKILL SIGHUP SIGPIPE SIGALRM SIGUSR1",
    "select": "poll epoll",
}


def run_without_posix(*arguments, missing_modules=MISSING_MODULES):
    """Run the command in an interpreter that lacks what Windows lacks. Return its exit code and output."""
    program = f"""if True:
        import importlib, sys
        for module_name, names in {MISSING_ATTRIBUTES!r}.items():
            for name in names.split():
                vars(importlib.import_module(module_name)).pop(name, None)
        sys.modules.update(dict.fromkeys({missing_modules!r}))
        import tallystick
        tallystick.verify, tallystick.verify_folder, tallystick.Watcher
        from tallystick.cli.main import main
        main()
    """
    result = subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)
    assert "Traceback" not in result.stderr
    assert "a fault in Tallystick" not in result.stderr
    return result.returncode, result.stdout + result.stderr


@pytest.fixture
def evidence_paths(own_log, tmp_path):
    run, _ = a_run(own_log.home, "order-1")
    (tmp_path / "bundle.json").write_text(json.dumps(own_log.bundle(run.id)))
    (tmp_path / "trust.json").write_text(json.dumps(own_log.trust.document))
    return tmp_path / "bundle.json", own_log.prove("order-1", tenant="shop-1", out=tmp_path / "proof").path


def test_verify_passes_with_a_trust_file(evidence_paths, tmp_path):
    options = "--trust", tmp_path / "trust.json", "--report", tmp_path / "report.html"
    exit_code, output = run_without_posix("verify", *evidence_paths, *options)
    assert (exit_code, "2 passed" in output) == (0, True)


def test_verify_passes_with_the_keys_of_a_home(evidence_paths, own_log):
    exit_code, output = run_without_posix("verify", *evidence_paths, "--home", own_log.home)
    assert (exit_code, "2 passed" in output) == (0, True)


def test_verify_trusts_no_key_without_a_trust_file_or_a_home(evidence_paths):
    exit_code, output = run_without_posix("verify", *evidence_paths)
    assert (exit_code, "no key is trusted" in output) == (1, True)


def test_watch_needs_only_file_locks(tmp_path):
    collector = Collector(tmp_path)
    (tmp_path / "trust.json").write_text(json.dumps(collector.log.trust.document))
    with collector.running():
        arguments = ["watch", collector.url, "--trust", tmp_path / "trust.json", "--token", collector.read]
        exit_code, output = run_without_posix(*arguments, "--state", tmp_path / "state")
        assert (exit_code, "POSIX file locks" in output, (tmp_path / "state").exists()) == (2, True, False)
        assert run_without_posix(*arguments, "--state", tmp_path / "state", missing_modules=())[0] == 0
