"""The one path in: validate, split by classification, commit to the Merkle log, fold into the summary."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import Struct

from tallystick import files
from tallystick.contract import limits
from tallystick.contract.findings import ANOTHERS, Finding, Forbidden, Invalid, Json
from tallystick.contract.framing import PAUSE, Framed
from tallystick.crypto.secret import Secret
from tallystick.log import pipes
from tallystick.log.parallel import Submit, ahead, in_order
from tallystick.log.prepare import Batch, Intake
from tallystick.log.tenancy import Tenant
from tallystick.log.writer import Writer
from tallystick.otel.requests import Document, Share, expanded, is_binary

Place = tuple[str, int]
"""A file and a line."""

_BATCH_DOCUMENTS = 1500
_BATCH_BYTES = 4 * limits.MIB
_SHARES_AHEAD = 4
_REJECTIONS_KEPT = 1000


@dataclass(frozen=True, slots=True)
class Rejection:
    file: str
    line: int
    findings: tuple[Finding, ...]

    def __str__(self) -> str:
        return "\n".join(f"{self.file}:{self.line}: {finding}" for finding in self.findings)


class Ingested(Struct):
    accepted: int = 0
    duplicate: int = 0
    rejected: int = 0
    rejections: list[Rejection] = []
    """The first thousand. `on_rejection` is told of them all."""

    def add(
        self, batch: Batch, accepted: int, places: Sequence[Place], on_rejection: Callable[[Rejection], object] | None
    ) -> None:
        self.accepted += accepted
        self.duplicate += batch.valid - accepted - batch.barred
        self.rejected += len(batch.rejected) + batch.barred
        rejections = [Rejection(*places[position], findings) for position, findings in sorted(batch.rejected.items())]
        rejections += [Rejection(*places[0], (ANOTHERS,))] if batch.barred else []
        self.rejections += rejections[: _REJECTIONS_KEPT - len(self.rejections)]
        if on_rejection:
            for rejection in rejections:
                on_rejection(rejection)

    def merge(self, other: "Ingested") -> None:
        self.accepted += other.accepted
        self.duplicate += other.duplicate
        self.rejected += other.rejected
        self.rejections += other.rejections[: _REJECTIONS_KEPT - len(self.rejections)]

    def to_json(self) -> Json:
        return {"accepted": self.accepted, "duplicate": self.duplicate, "rejected": self.rejected}


def append(writer: Writer, records: Sequence[Any], tenant: Tenant | None) -> Ingested:
    """All of the records, or `Invalid` and none of them."""
    # Even with nothing to store, the commit shows that the charter which rejected a record is in force.
    batch, accepted = writer.commit(lambda intake: intake.prepare(records, tenant, is_whole=True))
    if batch.rejected or batch.barred:
        findings = batch.rejected[min(batch.rejected)] if batch.rejected else (ANOTHERS,)
        raise (Forbidden if findings == (ANOTHERS,) else Invalid)(*findings)
    return Ingested(accepted, batch.valid - accepted)


def offer(
    writer: Writer, secret: Secret, shares: Iterator[Share], tenant: Tenant | None, submit: Submit | None
) -> Ingested:
    """A commit for each share, so that a large request lets others in.

    Without `submit`, a share is prepared inside its commit, in turn with all other work on the log.
    """
    result = Ingested()
    tasks = ((writer.intake, secret, [share], tenant) for share in shares)
    for task, prepared in ahead(submit, _prepare, tasks, _SHARES_AHEAD) if submit else ((t, None) for t in tasks):
        batch, accepted = writer.commit(partial(_current, prepared and prepared[0], task))
        result.add(batch, accepted, [("", 1)] * (batch.valid + len(batch.rejected)), None)
    return result


def ingest(
    writer: Writer,
    secret: Secret,
    sources: Iterable[files.Source],
    workers: int | None,
    progress: files.Progress | None,
    on_rejection: Callable[[Rejection], object] | None,
) -> Ingested:
    result = Ingested()
    places: list[list[Place]] = []

    def tasks() -> Iterator[tuple[Any, ...] | None]:
        for batch in _batches(sources, progress):
            if batch:
                places.append(batch[0])
            yield batch and (writer.intake, secret, batch[1], None)

    for task, (prepared, origins) in in_order(_prepare, tasks(), workers):
        batch, accepted = writer.commit(partial(_current, prepared, task))
        where = places.pop(0)
        result.add(batch, accepted, [where[origin] for origin in origins], on_rejection)
    return result


def _prepare(
    intake: Intake, secret: Secret, documents: list[Document], tenant: Tenant | None
) -> tuple[Batch, list[int]]:
    """Also, for each record, the position of the document that it came from."""
    records, origins = expanded(documents, secret, tenant.name if tenant else None)
    return intake.prepare(records, tenant), origins


def _current(prepared: Batch | None, task: tuple[Any, ...], intake: Intake) -> Batch:
    return (
        prepared if prepared and prepared.settings.bodies == intake.settings.bodies else _prepare(intake, *task[1:])[0]
    )


def _read_documents(source: files.Source, progress: files.Progress | None) -> Iterator[Framed]:
    if isinstance(source, str | os.PathLike) and pipes.is_pipe(source):
        yield 1, PAUSE  # Opening a named pipe waits for its writer.
    with files.open_source(source) as stream:
        reader = pipes.PipeReader(stream) if pipes.is_pipe(stream) else stream
        yield from files.documents(reader, limits.INGEST_DOCUMENT_BYTES, progress, binary=is_binary)


def _batches(
    sources: Iterable[files.Source], progress: files.Progress | None
) -> Iterator[tuple[list[Place], list[Document]] | None]:
    """None follows the last batch before a pipe's pause: all batches must be stored before the next is awaited."""
    where: list[Place] = []
    documents: list[Document] = []
    size = 0
    for source in sources:
        name = files.name_of(source)
        for line, text in _read_documents(source, progress):
            if text is PAUSE:
                yield from [(where, documents), None] if documents else [None]
                where, documents, size = [], [], 0
                continue
            where.append((name, line))
            documents.append(text)
            size += len(text) if isinstance(text, bytes) else 0
            if len(documents) == _BATCH_DOCUMENTS or size >= _BATCH_BYTES:
                yield where, documents
                where, documents, size = [], [], 0
    yield where, documents  # Even an empty one, which still finds a damaged log and brings its checkpoint up to date.
