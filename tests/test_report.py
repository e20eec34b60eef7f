import re
from base64 import b64encode
from hashlib import sha256
from html.parser import HTMLParser

from tallystick import Trust
from tallystick.pages import environment
from tallystick.pages.timeline import MOST_ROWS, timeline

from proofs import ANSWER, WHO, bundles_in
from support import tallystick
from traffic import Run

HOSTILE = '</title><script src=//x>alert(1)</script>"{{7*7}}\x1b[2J\nOK   forged\u202e'


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.source, self.tags, self.attributes, self.texts = file.read_text(encoding="utf-8"), set(), [], []
        self.feed(self.source[self.source.index("<html") :])
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        if self.lasttag not in ("style", "title"):
            self.texts.append(data)


def test_the_verdict_comes_first_and_the_page_needs_nothing_else(deployment):
    deployment.refund()
    page = Page(deployment.prove(disclose=["proposal", "approver", "caller"]) / "report.html")
    in_order = [
        *(f"Verified {ANSWER}", "Asked by clerk-7", "Allowed by Policy refund", "Approved by lead-2"),
        *("Committed refund of cents = 1999", "Read back As expected", "Timeline", "Proven by", "Only asserted"),
        "tallystick verify . --trust",
    ]
    places = [page.text.index(words) for words in in_order]
    assert places == sorted(places)
    assert [pair for pair in page.attributes if pair[0] in ("src", "href", "style")] == [("href", "#again")]
    style = re.search("<style>(.*)</style>", page.source, re.DOTALL)[1]
    assert (
        f"default-src 'none'; style-src 'sha256-{b64encode(sha256(style.encode()).digest()).decode()}'" in page.source
    )
    assert not re.search(r"url\(|@import", style)


def test_text_stays_text_in_the_report_and_on_the_terminal(deployment):
    deployment.refund()
    deployment.refund(HOSTILE, by=HOSTILE, proposal={"cents": 1, HOSTILE: HOSTILE}, who=WHO | {"tenant": HOSTILE})
    tame, folder = Page(deployment.prove() / "report.html"), deployment.prove(HOSTILE, tenant=HOSTILE)
    page = Page(folder / "report.html")
    assert (page.tags, dict(page.attributes).keys()) == (tame.tags, dict(tame.attributes).keys())
    assert 'approved by "</title><script src=//x>alert(1)</script>\\"{{7*7}}' in page.text

    (folder / "\x1b[2J.json").touch()
    done = tallystick("verify", folder, "--trust", deployment.trust)
    assert not re.search("[\x1b\u202e]", done.out + done.err + page.source)
    assert sum(line.startswith("OK") for line in done.out.splitlines()) == 1
    assert environment().from_string("{{ text }}").render(text="<b>\u202e") == "&lt;b&gt;\\u202e"


def test_an_auditors_own_report_follows_their_verdict(deployment, tmp_path):
    deployment.refund()
    folder = deployment.prove()
    tallystick("verify", folder, "--trust", deployment.trust, "--report", tmp_path / "good.html")
    assert f"Verified {ANSWER}. Checked with the keys given to verify" in Page(tmp_path / "good.html").text
    bundles_in(folder)[0].unlink()
    tallystick("verify", folder, "--trust", deployment.trust, "--report", tmp_path / "bad.html", code=1)
    text = Page(tmp_path / "bad.html").text
    assert ("NOT verified" in text, "Is missing" in text, "order-123" in text) == (True, True, False)


def test_the_timeline_takes_an_unknown_event_and_keeps_what_matters_of_a_long_run(shop):
    run = Run(shop)
    span = {
        "event_name": "new.span",
        "occurred_at": shop.now(),
        "kind": "model",
        "status": "error",
        "duration_us": 1500,
    }
    (row,) = timeline([("new.span", span)], (), Trust(), 0).rows
    assert (row.title, row.words, row.duration, row.is_setback) == ("new.span", ("model", "error"), 1_500_000, True)

    for _ in range(2 * MOST_ROWS):
        run.inference()
    run.effect()
    records = [(record.get("event_name", "effect_receipt"), record) for record in run.records]
    for trust, signature in ((Trust(shop.trust), "holds"), (Trust(), "fails")):
        line = timeline(records, [run.resource], trust, 2**62)
        assert (len(line.rows), len(line.rows) + line.left_out) == (MOST_ROWS, len(records) + 1)
        signed = [(row.title, row.signature) for row in line.rows if row.signature != "none"]
        assert signed == [("Commit", signature), ("Readback", signature)]
