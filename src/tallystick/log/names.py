"""The identifiers that a run repeats are stored once, and a one-byte mark stands for each in its records."""

from functools import lru_cache
from typing import Annotated

import msgspec

from tallystick.contract.findings import Json
from tallystick.contract.spans import OF_A_RUN

# Control characters never occur raw in JSON, so they can stand for names without loss.
_MARKS = (b"\x01", b"\x02", b"\x03", b"\x04", b"\x05")
_CONFIDENTIAL_MARKS = (b"\x11", b"\x12", b"\x13", b"\x14", b"\x15", b"\x16")
_IN_TELEMETRY = ("agent.tenant.hash", "agent.principal.id_hash", "agent.caller.id_hash")
_IN_ENVELOPE = ("tenant_hash", "agent_principal_hash", "caller_principal_hash")
_COLUMN = msgspec.msgpack.Decoder(
    Annotated[list[Annotated[bytes, msgspec.Meta(min_length=16, max_length=32)]], msgspec.Meta(max_length=6)]
)


class Names(msgspec.Struct, frozen=True, gc=False):
    """As JSON spells them. A run's lists only ever grow, so a mark keeps its meaning."""

    open: tuple[bytes, ...]
    """The run id first."""
    confidential: tuple[bytes, ...]

    def filled_from(self, record: Json, *, signed: bool) -> "Names":
        """With the record's trace, operation, tenant and principals, where it has none yet."""
        ids = self.open
        # All of a signed document is confidential, and not every span starts a run.
        if len(ids) < 2 and not signed and ("duration_us" not in record or record["kind"] in OF_A_RUN):
            ids += (record["trace_id"].encode(),)
            ids += (record["operation_id"][7:].encode(),) if "operation_id" in record else ()
        fields, keys = (record["telemetry"], _IN_TELEMETRY) if "telemetry" in record else (record, _IN_ENVELOPE)
        pseudonyms = tuple([fields[key][7:].encode() for key in keys if key in fields])
        return Names(ids, pseudonyms if len(pseudonyms) > len(self.confidential) else self.confidential)

    def begins_with(self, other: "Names") -> bool:
        """Whether what was shortened with the other list is restored by this one."""
        ids, pseudonyms = self.open[: len(other.open)], self.confidential[: len(other.confidential)]
        return ids == other.open and pseudonyms == other.confidential

    def extended(self, more: "Names") -> "Names":
        ids, pseudonyms = _extended(self.open, more.open), _extended(self.confidential, more.confidential)
        return Names(ids[: len(_MARKS)], pseudonyms[: len(_CONFIDENTIAL_MARKS)])

    def shorten(self, text: bytes, *, confidential: bool) -> bytes:
        """A body never depends on a confidential name, so that those can be erased without it."""
        for name, mark in _marked(self, confidential):
            text = mark.join(text.split(name))  # One pass, where `replace` makes two.
        return text

    def restore(self, text: bytes, *, confidential: bool) -> bytes:
        for name, mark in _marked(self, confidential):
            text = text.replace(mark, name)
        return text

    def columns(self) -> tuple[bytes, bytes]:
        return _to_column(self.open[1:]), _to_column(self.confidential)

    @classmethod
    def from_columns(cls, run_id: str, names: bytes, confidential: bytes) -> "Names":
        return cls((run_id.encode(), *_from_column(names)), _from_column(confidential))


NO_NAMES = Names((), ())


def as_uuid(run: bytes) -> str:
    digits = run.hex()
    return f"{digits[:8]}-{digits[8:12]}-{digits[12:16]}-{digits[16:20]}-{digits[20:]}"


def from_uuid(run_id: str) -> bytes:
    return bytes.fromhex(run_id.replace("-", ""))


@lru_cache(maxsize=2048)
def _marked(names: Names, confidential: bool) -> list[tuple[bytes, bytes]]:
    pseudonyms = names.confidential if confidential else ()
    return [*zip(pseudonyms, _CONFIDENTIAL_MARKS, strict=False), *zip(names.open, _MARKS, strict=False)]


def _extended(names: tuple[bytes, ...], more: tuple[bytes, ...]) -> tuple[bytes, ...]:
    return more if more[: len(names)] == names else names + tuple(name for name in more if name not in names)


def _to_column(names: tuple[bytes, ...]) -> bytes:
    return msgspec.msgpack.encode([bytes.fromhex(name.decode()) for name in names])


def _from_column(column: bytes) -> tuple[bytes, ...]:
    return tuple([name.hex().encode() for name in _COLUMN.decode(column)])
