"""What every page of the console has: its visitor, its links, its stylesheet."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from hashlib import sha256
from typing import Any, NamedTuple
from urllib.parse import urlencode

from tallystick.contract import instants
from tallystick.evidence import erasure, objectives, sli
from tallystick.pages import charts, environment, stylesheet, words

ROOT = "/console"


@dataclass(frozen=True)
class Visitor:
    address: str
    """The collector's, as the visitor reached it."""
    is_generated: bool
    needs_tokens: bool
    is_admitted: bool
    name: str
    tenant: str | None = field(repr=False)
    """The one that the token is bound to."""


class Asset(NamedTuple):
    type: str
    text: str


@dataclass(frozen=True)
class Link:
    """A page and its filters. Calling it gives its URL, with some of them changed."""

    path: str
    filters: Mapping[str, Any]

    def __call__(self, **changed: Any) -> str:
        query = urlencode({name: _text(each) for name, each in {**self.filters, **changed}.items() if each}, safe=":")
        return f"{ROOT}{self.path}{'?' * bool(query)}{query}"

    def before_a_period(self, **changed: Any) -> str:
        """The URL up to where a bucket's `query` follows. A chart has too many links to make each from the start."""
        url = self(**changed, since=None, until=None)
        return url + ("&" if "?" in url else "?")

    def narrowed(self, **changed: Any) -> "Link":
        return Link(self.path, {**self.filters, **changed})

    def text(self, name: str) -> str:
        return _text(self.filters.get(name) or "")


def render(page: str, visitor: Visitor, /, **given: Any) -> str:
    style, icon = (f"{ROOT}/assets/{name}" for name in assets())
    shared = {"root": ROOT, "style": style, "icon": icon, "words": words, "charts": charts, "parse": instants.parse}
    shared |= {"figures": sli.figures, "count_behind": sli.count_behind, "amount": objectives.amount}
    shared |= {"erased": erasure.in_words}
    return environment().get_template(f"console/{page}.html").render(shared | given, visitor=visitor)


@cache
def assets() -> dict[str, Asset]:
    """Each is named by its content, so a browser may keep it for ever."""
    style = Asset("text/css", stylesheet("base.css") + stylesheet("console.css"))
    named = (("css", style), ("svg", Asset("image/svg+xml", stylesheet("icon.svg"))))
    return {f"{sha256(asset.text.encode()).hexdigest()[:12]}.{suffix}": asset for suffix, asset in named}


def _text(value: Any) -> str:
    return words.in_a_form(value) if isinstance(value, datetime) else str(value)
