"""Reading what users hand us. All that is judged about the bytes is in the layers below."""

import gzip
import io
import json
import os
import re
import time
import tomllib
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, TypeVar

from tallystick.contract import jsontext, limits
from tallystick.contract.charter import Charter
from tallystick.contract.findings import Finding, Invalid, TallystickError
from tallystick.contract.framing import PAUSE, Framed, frame, larger_than
from tallystick.crypto.canonical import canonical
from tallystick.crypto.trust import Trust
from tallystick.environment import read_text as read_text, setting
from tallystick.evidence.verify import Verdict, unreadable, verify_document

PathLike = str | os.PathLike[str]
Stream = IO[bytes] | io.BufferedIOBase
Source = PathLike | Stream
Progress = Callable[[int], object]
"""Called with the amount of work just done."""

T = TypeVar("T")

_BLOCK = limits.MIB
_GZIP = b"\x1f\x8b"
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{limits.KEY_PARTS}}}""")


def name_of(source: Source) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else str(getattr(source, "name", "-"))


def require_readable(sources: Iterable[Source]) -> None:
    """So that a mistyped name stops the work before any of it is done. It opens nothing: a pipe opens once."""
    for path in (Path(source) for source in sources if isinstance(source, str | os.PathLike)):
        if path.is_dir() or not os.access(path, os.R_OK):
            problem = "is a folder" if path.is_dir() else "cannot be read" if path.exists() else "no such file"
            raise TallystickError(f"{path}: {problem}")


class Binary(bytes):
    """A whole file that is not JSON."""


def documents(
    source: Source, limit: int, progress: Progress | None = None, *, binary: Callable[[str, bytes], bool] | None = None
) -> Iterator[Framed]:
    """The documents of a file, gzipped or not. Progress is in the file's own bytes.

    If `binary` says so of its name and its first bytes, the file is one `Binary` document, with a request's limit.
    """
    faults: list[Finding] = []
    line = 1
    with open_source(source) as stream:
        blocks = _blocks(stream, progress, faults)
        head = next(blocks, b"")
        blocks = chain([head], blocks)
        if binary and binary(name_of(source), head):
            whole = _whole(blocks, limits.REQUEST_BYTES)
            yield from [] if faults else [(line, whole)]
        elif head[:4].strip(b"\x00") and not json.detect_encoding(head[:4]).startswith("utf-8"):
            faults.append(Finding("encoding", "is not UTF-8 text; JSON must be saved as UTF-8"))
        else:
            for line, text in frame(blocks, limit):
                yield line, text
    for fault in faults:
        yield line, fault


def _whole(blocks: Iterator[bytes], limit: int) -> Binary | Finding:
    whole = bytearray()
    for block in blocks:
        whole += b"" if block is PAUSE else block
        if len(whole) > limit:
            return larger_than(limit)
    return Binary(whole)


def verify(
    document: Any, trust: Trust | PathLike, *, allow_unsigned: bool = False, require_independent: bool = False
) -> Verdict:
    """The verdict on a receipt, bundle or event, given as a dict or as JSON text."""
    trusted = read_trust(trust)
    try:
        if isinstance(document, str | bytes):
            text = document.encode(errors="surrogatepass") if isinstance(document, str) else document
            document = jsontext.parse_document(text.removeprefix(BOM_UTF8))
    except Invalid as error:
        return unreadable(*error.findings)
    verdict = verify_document(document, trusted, time.time_ns(), allow_unsigned=allow_unsigned)
    return verdict.require_independent() if require_independent else verdict


def verify_file(
    source: Source,
    trust: Trust | PathLike,
    *,
    allow_unsigned: bool = False,
    require_independent: bool = False,
    progress: Progress | None = None,
) -> Iterator[tuple[int, Verdict]]:
    """Each document's line and verdict. A file with no document gives one failure."""
    trusted, line = read_trust(trust), 0
    options = {"allow_unsigned": allow_unsigned, "require_independent": require_independent}
    for line, text in documents(source, limits.BUNDLE_BYTES, progress):
        yield line, unreadable(text) if isinstance(text, Finding) else verify(text, trusted, **options)
    if not line:
        yield 1, unreadable(Finding("empty", "holds no document, so nothing was verified"))


def read_trust(source: Trust | PathLike) -> Trust:
    if isinstance(source, Trust):
        return source
    return _settings(source, lambda text: Trust(_json_object(text)))


def trust_in_environment() -> Trust | None:
    if not (text := setting("TRUST")):
        return None
    try:
        return Trust(_json_object(text))
    except (Invalid, UnicodeError) as error:
        raise TallystickError(f"$TALLYSTICK_TRUST must hold a trust file's JSON: {error}") from None


def read_charter(source: Charter | PathLike) -> Charter:
    """An event type's schema may be the name of a JSON file beside the charter, which is read into it."""
    if isinstance(source, Charter):
        return source

    def load(text: str) -> Charter:
        if _LONG_KEY.search(text):
            raise Invalid(Finding("limit", f"has a dotted key of more than {limits.KEY_PARTS} parts"))
        document = tomllib.loads(text)
        declared = document.get("event_types")
        for each in declared if isinstance(declared, list) else ():
            if isinstance(each, dict) and isinstance(each.get("schema"), str):
                each["schema"] = _settings(Path(source).parent / each["schema"], _json_object)
        charter = Charter(document)
        canonical(document)  # TOML has numbers that the log could not record.
        return charter

    return _settings(source, load)


def _json_object(text: str) -> dict[str, Any]:
    document = jsontext.parse(text.encode())
    if not isinstance(document, dict):
        raise Invalid(Finding("schema", "must be a JSON object", rule="type"))
    return document


def _settings(path: PathLike, load: Callable[[str], T]) -> T:
    try:
        return load(read_text(path))
    except RecursionError:
        raise TallystickError(f"{path}: is nested too deeply") from None
    except (Invalid, ValueError) as error:
        raise TallystickError(f"{path}: {error}") from None


def open_source(source: Source) -> AbstractContextManager[Stream]:
    if not isinstance(source, str | os.PathLike):
        return nullcontext(source)
    try:
        return Path(source).open("rb")
    except OSError as error:
        raise TallystickError(f"{source}: {error.strerror}") from None


def _blocks(stream: Stream, progress: Progress | None, faults: list[Finding]) -> Iterator[bytes]:
    """Ends early, with a fault, where the bytes cannot be used."""
    head = stream.read(_BLOCK)
    if head.startswith(_GZIP):
        return _gunzipped(head, stream, progress, faults)
    return _counted(chain([head], iter(partial(stream.read, _BLOCK), b"")), progress)


def _counted(blocks: Iterable[bytes], progress: Progress | None) -> Iterator[bytes]:
    for block in filter(None, blocks):
        if progress and block is not PAUSE:
            progress(len(block))
        yield block


def _gunzipped(head: bytes, rest: Stream, progress: Progress | None, faults: list[Finding]) -> Iterator[bytes]:
    """Twice over, because the checksum comes last, and damage can yield valid records that nobody wrote."""
    with SpooledTemporaryFile(4 * limits.INGEST_DOCUMENT_BYTES) as copy:
        if rest.seekable():
            file, start = rest, rest.tell() - len(head)
        else:
            file, start = copy, 0
            copy.write(head)
            for block in iter(partial(rest.read, _BLOCK), b""):
                copy.write(b"" if block is PAUSE else block)
        for checked in (False, True):
            done = file.seek(start)
            archive = gzip.GzipFile(fileobj=file, mode="rb")
            try:
                while block := archive.read1(_BLOCK):
                    if checked:
                        if progress:
                            progress(file.tell() - done)
                        done = file.tell()
                        yield block
            except EOFError:
                faults += [Finding("gzip", "the gzip data is cut short after this line")] * checked
            except (gzip.BadGzipFile, zlib.error):
                faults.append(Finding("gzip", "the gzip data is damaged, so nothing in it can be believed"))
                return
