"""A proof as a folder: `proof.json`, a bundle for each run, and a report that is never read back."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from tallystick import files
from tallystick.contract import jsontext, limits
from tallystick.contract.findings import Finding, Invalid, Json, TallystickError
from tallystick.crypto.trust import Trust
from tallystick.evidence.proof import MANIFEST, ProofVerdict, file_of, not_intact, verify_proof, within
from tallystick.home import explained

REPORT = "report.html"

_BUNDLE = re.compile(re.escape(file_of("RUN")).replace("RUN", "[0-9a-f-]{36}"))


def is_evidence(name: str) -> bool:
    """A folder with any such file is a proof. So one that has lost its manifest fails, and is not so many bundles."""
    return name == MANIFEST or _BUNDLE.fullmatch(name) is not None


def verify_folder(
    path: files.PathLike, trust: Trust | files.PathLike, *, require_independent: bool = False
) -> ProofVerdict:
    """The verdict on a folder that `prove` wrote. Any other file in it, a report or a trust file, is not read."""
    folder, trusted = Path(path), files.read_trust(trust)
    with explained(folder):
        names = sorted(file.name for file in folder.iterdir() if is_evidence(file.name))
    found = (
        [] if MANIFEST in names else [Finding("manifest", "is missing, so nothing says what belongs here", MANIFEST)]
    )
    documents = {}
    for name in names:
        try:
            documents[name] = _document(folder / name)
        except Invalid as error:
            found += within(name, error.findings)
    if found:
        return not_intact(*found)
    manifest = documents.pop(MANIFEST)
    verdict = verify_proof(manifest, documents, trusted, time.time_ns())
    return verdict.require_independent() if require_independent else verdict


def _document(file: Path) -> Any:
    if not file.is_file():  # Reading a pipe would never end.
        raise Invalid(Finding("manifest", "is not a file"))
    texts: list[bytes] = []
    for _, text in files.documents(file, limits.BUNDLE_BYTES):
        if isinstance(text, Finding):
            raise Invalid(text)
        if texts:
            raise Invalid(Finding("json", "holds more than one document"))
        texts.append(text)
    if not texts:
        raise Invalid(Finding("empty", "holds no document"))
    return jsontext.parse_document(texts[0])


def write_report(file: Path, verdict: ProofVerdict) -> None:
    """Never over a file that is there, which could be evidence."""
    from tallystick.pages.report import report

    with explained(file), file.open("xb") as opened:
        opened.write(report(verdict).encode())


def require_vacant(folder: Path) -> None:
    with explained(folder):
        if folder.exists() and any(folder.iterdir()):
            raise TallystickError(f"{folder}: is not empty, and a proof needs a folder of its own")


def write_proof(folder: Path, manifest: Json, bundles: Mapping[str, Json], verdict: ProofVerdict) -> None:
    """It replaces no file. The manifest goes first: of two at once only one can write it, and half a proof fails."""
    from tallystick.pages.report import report

    contents = {
        MANIFEST: msgspec.json.format(msgspec.json.encode(manifest)) + b"\n",
        **{name: msgspec.json.encode(bundle) + b"\n" for name, bundle in bundles.items()},
        REPORT: report(verdict, by_its_maker=True).encode(),
    }
    require_vacant(folder)
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
    written = []
    try:
        for name, content in contents.items():
            with explained(folder / name), (folder / name).open("xb") as file:
                written.append(folder / name)
                file.write(content)
    except BaseException:
        for path in reversed(written):
            with suppress(OSError):
                path.unlink()
        raise
