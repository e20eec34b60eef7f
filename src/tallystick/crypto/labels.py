"""The names of workflows, tools and models, made fit to record. One that could be free text becomes a pseudonym."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from tallystick.crypto.pseudonyms import Pseudonyms

_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@/-]{0,127}")
_PERSONAL = re.compile(r".*@.*\.[A-Za-z]{2,}|.*://.*|[^A-Za-z]*")  # An email address, a URL, or a number.
_IDENTIFIER = re.compile(r"[a-z][a-z0-9_]{1,63}")


class Labels:
    def __init__(self, names: Pseudonyms, on_hiding: Callable[[], object] = bool) -> None:
        self._names, self._on_hiding = names, on_hiding
        self._reference, self._identifier = lru_cache(1024)(self._as_reference), lru_cache(1024)(self._as_identifier)

    def reference(self, name: Any) -> str:
        """A tool's or a model's name."""
        return self._reference(name if type(name) is str else _text(name))

    def identifier(self, name: Any) -> str:
        """A workflow's, a state's or a source's name, which the contract wants in lower case."""
        return self._identifier(name if type(name) is str else _text(name))

    def _as_reference(self, name: str) -> str:
        return name if _REFERENCE.fullmatch(name) and not _PERSONAL.fullmatch(name) else self._hidden(name)

    def _as_identifier(self, name: str) -> str:
        tidied = name.lower().replace("-", "_").replace(".", "_")
        return tidied if _IDENTIFIER.fullmatch(tidied) else "name_" + self._hidden(name)[7:39]

    def _hidden(self, name: str) -> str:
        self._on_hiding()
        return self._names.of("name", name.encode(errors="replace").decode())


def _text(name: Any) -> str:
    return str(getattr(name, "value", name))
