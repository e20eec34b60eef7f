"""What an agent is made of, and the digest that names that release."""

from collections.abc import Mapping
from typing import Any

from tallystick.agent import labels
from tallystick.contract.events import RunComponents
from tallystick.contract.findings import Invalid, Json, TallystickError
from tallystick.contract.transition import ComponentVersions
from tallystick.contract.version import VERSION
from tallystick.crypto.canonical import canonical, digest

Components = Mapping[str, str | tuple[str, Any]]
"""By part: its version, or its version and its content (any JSON, or bytes), of which only a digest is kept."""


class Release:
    def __init__(self, system: str, workflow: str, version: str, given: Components) -> None:
        if unknown := given.keys() - RunComponents.__annotations__.keys():
            raise TallystickError(
                f"{min(unknown)} is no component; those are {', '.join(RunComponents.__annotations__)}"
            )
        ids = {"agent_system": system, "workflow": workflow, "runtime": "tallystick"}
        versions: Components = {"agent_system": version, "workflow": version, "runtime": VERSION}
        parts = {**dict.fromkeys(ComponentVersions.__annotations__, "0.0.0"), **versions, **given}
        self.components = {part: _component(ids.get(part, part), said) for part, said in parts.items()}
        self.of_a_transition = {part: self.components[part] for part in ComponentVersions.__annotations__}
        self.digest = digest(canonical(self.components))


def _component(name: str, said: str | tuple[str, Any]) -> Json:
    version, content = (said, None) if isinstance(said, str) else said
    try:
        fingerprint = digest(canonical([name, version, digest(content) if isinstance(content, bytes) else content]))
    except Invalid:
        raise TallystickError(f"the content of the component {name} must be JSON or bytes") from None
    return {"id": name, "version": labels.version(version), "digest": fingerprint}
