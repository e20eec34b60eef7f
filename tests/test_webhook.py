import hmac
import json
import os
import queue
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tallystick import TallystickError, Trust
from tallystick.evidence.alerts import Alert
from tallystick.monitor import webhook
from tallystick.monitor.monitor import Alerts
from tallystick.monitor.webhook import Webhook

from browsing import wait_until
from serving import Collector
from support import at, paths, tallystick
from traffic import Run
from watching import take

PATH = "/hooks/T0PSECRET?key=hush"
BURN = Alert("fast_burn", "page", "it burns", "refunds", "trace_completeness")
FIRING, QUIET = Alerts([BURN], True), Alerts([], True)


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        status = server.statuses.pop(0) if server.statuses else server.status
        server.requests.put((self.path, self.headers, body))
        server.may_answer.wait(30)
        if status == 200:
            server.taken.append(json.loads(body))
        if status:
            self.send_response(status, PATH)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(webhook, "FIRST_RETRY_SECONDS", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.status, server.statuses, server.taken, server.requests = 200, [], [], queue.Queue()
        server.url, server.may_answer = f"http://127.0.0.1:{server.server_port}{PATH}", threading.Event()
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def told(server, hook, *checks):
    for alerts in checks:
        hook.notify(alerts)
    assert hook.flush(30)
    return [notice["status"] for notice in server.taken]


def test_it_tells_once_of_firing_and_once_of_resolving(server, tmp_path):
    with Webhook(server.url, tmp_path, secret="shared") as hook:
        assert told(server, hook, QUIET, FIRING, FIRING, QUIET, QUIET) == ["firing", "resolved"]
    path, headers, body = server.requests.get()
    signed = dict(part.split("=") for part in headers["Tallystick-Signature"].split(","))
    assert signed["v1"] == hmac.new(b"shared", signed["t"].encode() + b"." + body, "sha256").hexdigest()
    assert (path, headers["Content-Type"]) == (PATH, "application/json")
    assert BURN.labels().items() <= server.taken[0].items()
    assert server.taken[0]["text"].startswith("[FIRING] Tallystick fast_burn/refunds/trace_completeness: it burns")


def test_it_retries_follows_no_redirect_and_never_shows_the_url(server, tmp_path, caplog):
    server.statuses = [500, 307, 302, 404, None]
    with Webhook(server.url, tmp_path) as hook:
        assert told(server, hook, FIRING, QUIET) == ["firing", "resolved"]
    requests = list(server.requests.queue)
    assert [path for path, _, _ in requests] == [PATH] * 7
    assert len({body for _, _, body in requests}) == 2
    assert all(problem in caplog.text for problem in ("status 307", "RemoteDisconnected"))
    kept = caplog.text + "".join(file.read_text() for file in tmp_path.iterdir())
    assert not any(part in kept for part in ("T0PSECRET", "hush", "127.0.0.1"))


def test_a_restart_loses_nothing_and_repeats_nothing(server, tmp_path):
    server.status = 503
    with Webhook(server.url, tmp_path) as hook:
        hook.notify(FIRING)
        assert not hook.flush(0.05)
    server.status = 200
    for checks, expected in (([], 1), ([Alerts([], False), FIRING], 1), ([QUIET], 2)):
        with Webhook(server.url, tmp_path) as hook:
            told(server, hook, *checks)
        distinct = {notice["id"]: notice["status"] for notice in server.taken}  # One may have been under way.
        assert list(distinct.values()) == ["firing", "resolved"][:expected]


def test_a_receiver_that_hangs_blocks_nothing_and_what_waits_is_bounded(server, tmp_path):
    server.may_answer.clear()
    with Webhook(server.url, tmp_path) as hook:
        hook.notify(FIRING)
        server.requests.get(timeout=30)
        for alerts in [QUIET, FIRING] * 20:
            hook.notify(alerts)
        assert (hook.waiting, server.taken) == (8, [])
        server.may_answer.set()
        assert told(server, hook) == ["firing", "resolved"] * 3 + ["firing"] * 2


def test_a_further_offence_is_told_but_not_twice_in_a_minute(clock, server, tmp_path):
    one, two = (Alerts([Alert("duplicate_effect", "page", "", marks=frozenset(marks))], True) for marks in ("a", "ab"))
    with Webhook(server.url, tmp_path) as hook:
        assert len(told(server, hook, one, two)) == 1
        for alerts in (two, two, one):
            clock.advance(minutes=1)
            assert told(server, hook, alerts) == ["firing"] * 2


@pytest.mark.parametrize(
    "url",
    [
        "hush",
        "ftp://127.0.0.1/hush",
        "http://127.0.0.1:hush/",
        "http://[hush",
        "http:///hush",
        "http://a:hush@127.0.0.1/",
    ]
    + [f"http://127.0.0.1/hush{odd}x" for odd in " \né"],
)
def test_a_bad_url_is_refused_without_being_quoted(tmp_path, url):
    with pytest.raises(TallystickError, match="the webhook's URL") as caught:
        Webhook(url, tmp_path)
    assert ("hush" in str(caught.value), caught.value.__context__) == (False, None)


def test_its_file_has_one_keeper_and_damage_is_named(server, tmp_path):
    with Webhook(server.url, tmp_path), pytest.raises(TallystickError, match="another process"):
        Webhook(server.url, tmp_path)
    (tmp_path / "alerts.json").write_text("{")
    with pytest.raises(TallystickError, match=r"alerts\.json: is damaged"):
        Webhook(server.url, tmp_path)


def test_the_command_notifies_and_sends_no_identifier(server, log, shop, tmp_path):
    assert "needs TALLYSTICK_WEBHOOK_URL" in tallystick("alerts", "--notify", "--home", log.home, code=2).err
    (tmp_path / "url").write_text(server.url + "\n")
    environment = os.environ | {"TALLYSTICK_WEBHOOK_URL_FILE": str(tmp_path / "url")}
    run = shop.refund()
    decision = take(run, "agent.policy.decision")
    for records, code in ((run.records, 1), ([], 1), ([decision], 0)):
        log.append(*records)
        tallystick("alerts", "--notify", "--home", log.home, code=code, env=environment)
    assert [(n["alert"], n["status"]) for n in server.taken] == [
        ("unauthorized_effect", s) for s in ("firing", "resolved")
    ]
    values = {at(record, path) for record in run.records for path in paths(record) if isinstance(at(record, path), str)}
    sent = json.dumps(server.taken) + (log.home / "alerts.json").read_text()
    assert [value for value in values if len(value) >= 16 and value in sent] == []


def test_collector_notifies_an_unresolved_effect_and_its_resolution_after_a_restart(
    server, shop, tmp_path, monkeypatch
):
    collector, run = Collector(tmp_path, trust=Trust(shop.trust)), Run(shop)
    intent, tool_span = run.intend()
    monkeypatch.setenv("TALLYSTICK_WEBHOOK_URL", server.url)
    refusal = intent | {"phase": "refused", "error_code": "RECONCILED"}
    with collector.log as log:
        log.append(*run.end("timeout_exhausted").records)
        with collector.running("--notify"):
            wait_until(lambda: server.taken)
        with collector.running("--notify"):
            log.append(run.event("agent.external.effect", refusal, tool_span))
            wait_until(lambda: server.taken[-1]["status"] == "resolved")
    notices = {notice["id"]: (notice["alert"], notice["status"]) for notice in server.taken}
    assert list(notices.values()) == [("unresolved_effect", "firing"), ("unresolved_effect", "resolved")]


def test_the_collector_tells_of_an_alert_with_nobody_watching(server, shop, tmp_path, monkeypatch):
    collector = Collector(tmp_path, trust=Trust(shop.trust))
    assert "--notify needs" in tallystick("serve", "--notify", "--port", 0, "--home", collector.home, code=2).err
    monkeypatch.setenv("TALLYSTICK_WEBHOOK_URL", server.url)
    with collector.running("--notify"), collector.log as log:
        first = shop.refund()
        log.append(*first.records, *shop.refund(tenant=first.tenant, order=first.order).records)
        notice = json.loads(server.requests.get(timeout=60)[2])
    assert (notice["alert"], notice["status"]) == ("duplicate_effect", "firing")
    assert "T0PSECRET" not in collector.announced + collector.errors()
