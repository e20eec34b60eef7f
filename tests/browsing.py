"""What the tests of the console share: a log with one run of each kind, and ways to read a page."""

import html
import re
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from tallystick import Trust
from tallystick.demo.history import spans

from serving import Collector, bearer
from support import changed, charter, records_of
from traffic import Run, Shop

MARKUP = "<script>alert(1)</script><img src=x>\u202e"


@contextmanager
def shop_console(folder):
    """Its runs are shop-1's, but for `theirs`, `twice` and `observed`. `shared` also names shop-2."""
    shop = Shop(seed=3, start=datetime.now(UTC) - timedelta(hours=3))
    trust = {"keys": [*shop.trust["keys"], Shop(seed=4).trust["keys"][1] | {"kid": MARKUP, "issuer": MARKUP}]}
    objectives = {"accepted_outcome_rate": {"min": 0.99}, "trace_completeness": {"min": 0.5}}
    collector = Collector(folder, charter=charter(objectives=objectives), trust=Trust(trust))
    shop.names, ours = collector.log.pseudonyms, {"tenant": "shop-1"}
    runs = SimpleNamespace(
        good=shop.refund(order="CANARY-order", approver="lead-2", **ours),
        denied=shop.refund(decision="deny", **ours),
        differing=shop.refund(observed={"cents": 1}, **ours),
        forged=shop.refund(**ours),
        lost=Run(shop, **ours),
        shared=shop.refund(**ours),
        theirs=shop.refund(tenant="CANARY-shop"),
    )
    runs.twice = shop.refund(order=runs.theirs.order, tenant=runs.theirs.tenant)
    runs.lost.intend()
    runs.lost.end("timeout_exhausted")
    receipt = runs.forged.receipts[0]
    runs.forged.records[runs.forged.records.index(receipt)] = changed(receipt, ("service_receipt", "key_id"), "other")
    runs.shared.decide(runs.shared.tool("refund", status="denied"), "deny")["tenant_hash"] = shop.names.of(
        "tenant", "shop-2"
    )
    shop.tenants = ["shop-2"]
    observed = spans(shop)
    filler = [shop.refund(decision="deny", **ours) for _ in range(55)]
    with collector.log as log:
        log.append(*records_of(*vars(runs).values(), *filler), *observed)
    collector.shop, collector.runs, collector.observed = shop, runs, observed[0]["run_id"]
    with collector.running():
        wait_until(lambda: "\ntallystick_monitor_complete 1" in collector.get("/metrics").text)
        yield collector


def wait_until(holds):
    for _ in range(600):
        if holds():
            return
        time.sleep(0.1)
    raise AssertionError("it never came to hold")


def page(collector, url, token=None, status=200):
    reply = collector.client.get(url, headers=bearer(token or collector.read))
    assert reply.status_code == status, collector.errors()
    return reply.text


def listed(collector, url, token=None):
    """The runs of a list, over all its pages."""
    text = page(collector, url, token)
    found = re.findall(r'<td><a class="mono" href="/console/runs/([\w-]+)"', text)
    following = re.search(r'rel="next" href="(.*?)"', text)
    return found + (listed(collector, html.unescape(following[1]), token) if following else [])


def words(text):
    return " ".join(html.unescape(re.sub("<.*?>", " ", text, flags=re.DOTALL)).split())


def checks_in(text):
    return dict(re.findall(r'data-check="(\w+)" data-state="(\w+)"', text))
