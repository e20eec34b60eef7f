"""Strict JSON: text that two parsers could read differently is refused."""

import re
from typing import Any

import jiter

from tallystick.contract import limits
from tallystick.contract.findings import Finding, Invalid

TOO_DEEP = Finding("limit", f"is nested more than {limits.NESTING} levels deep")


def parse(text: bytes) -> Any:
    try:
        return jiter.from_json(text, allow_inf_nan=False, catch_duplicate_keys=True)
    except ValueError as error:
        finding = _explain(str(error))
    raise Invalid(finding)  # Outside the handler: the parser's error can quote a key.


def parse_document(text: bytes) -> Any:
    """Parse a record, a bundle or a manifest, unless its values would take far more memory than its text."""
    if len(text) > limits.OPENING_BRACKETS:
        bracket_count = text.count(b"[") + text.count(b"{")
        _require_count(text, "opening brackets", bracket_count, limits.OPENING_BRACKETS + len(text) // 16)
        _require_count(text, "commas", text.count(b","), limits.COMMAS + len(text) // 8)
    return parse(text)


def _require_count(text: bytes, name: str, count: int, maximum: int) -> None:
    if count > maximum and count > maximum + _compute_allowance(text):
        raise Invalid(Finding("limit", f"has {count:,} {name}, and a document of its size may have {maximum:,}"))


def _compute_allowance(text: bytes) -> int:
    """Tiny values may fill each record of a bundle, which has a fingerprint, and each opening of a proof's manifest."""
    return text.count(b'"fingerprint"') * limits.RECORD_BYTES + text.count(b'"pseudonym"') * limits.PROPOSAL_BYTES


def _explain(reason: str) -> Finding:
    if reason.startswith("recursion limit"):
        return TOO_DEEP
    position = re.search(r" at line (\d+) column (\d+)\Z", reason)
    where = ""
    if position:
        line, column = position.groups()
        where = f" at column {column}" + ("" if line == "1" else f" of its line {line}")
        reason = reason[: position.start()]
    if reason.startswith("Detected duplicate key"):
        return Finding("duplicate_key", f"repeats a key within one object{where}")
    return Finding("json", f"is not valid JSON in UTF-8: {reason}{where}")
