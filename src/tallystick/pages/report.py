"""A proof's verdict as one page that needs nothing else, and that nothing ever reads back."""

from collections.abc import Iterator
from hashlib import sha256

from markupsafe import Markup

from tallystick.contract import instants
from tallystick.crypto.encoding import to_base64
from tallystick.evidence.account import Account, Attempt
from tallystick.evidence.proof import ProofVerdict
from tallystick.pages import environment, stylesheet
from tallystick.pages.timeline import Timeline, timeline
from tallystick.pages.words import span


def report(verdict: ProofVerdict, *, by_its_maker: bool = False) -> str:
    """`by_its_maker` says that the verdict was reached with the log's keys, and not with the reader's."""
    account, style = verdict.account, stylesheet("base.css") + stylesheet("report.css")
    return (
        environment()
        .get_template("report.html")
        .render(
            verdict=verdict,
            account=account,
            runs=list(_timelines(account)) if account else [],
            by_its_maker=by_its_maker,
            style=Markup(style),
            style_hash=to_base64(sha256(style.encode()).digest()),
            moment=instants.to_words,
            span=span,
            parse=instants.parse,
        )
    )


def _timelines(account: Account) -> Iterator[tuple[Attempt, Timeline]]:
    resources = {name.resource for name in account.names}
    for attempt in account.attempts:
        records = ((each.type, each.record) for each in attempt.records)
        yield attempt, timeline(records, resources, account.trust, account.now)
