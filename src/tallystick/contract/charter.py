"""The charter: what a deployment declares about its workflows. All of it is optional."""

from functools import cache
from typing import Annotated, Any, TypedDict

from tallystick.contract.catalog import Catalog, DocumentType
from tallystick.contract.event_types import event_type
from tallystick.contract.fields import Digest, Id, Ordinal, Reference, Rule, ShortVersion, schema_of
from tallystick.contract.findings import Finding, Invalid, Json, json_path
from tallystick.contract.objectives import Objective, Objectives, objectives_in, obstacle
from tallystick.contract.retention import Policy, RetentionRules, SamplingRules
from tallystick.contract.schema import Schema

Positive = Annotated[float, Rule(exclusiveMinimum=0, maximum=10**9)]


class Budgets(TypedDict, total=False):
    cost_usd: Positive
    steps: Ordinal
    seconds: Positive


class Workflow(TypedDict, total=False):
    """A list that is absent puts no bound on the workflow; an empty one admits nothing."""

    states: list[Id]
    stop_reasons: list[Id]
    verifiers: list[Reference]
    releases: list[Digest]
    actions: list[Id]
    budgets: Budgets
    eligible: bool
    ineligible_stop_reasons: list[Id]
    objectives: Objectives


class EventType(TypedDict):
    name: Annotated[str, Rule(pattern=r"^[a-z][a-z0-9_]*(\.[a-z][a-z0-9_]*)+$", maxLength=96)]
    version: ShortVersion
    schema: dict[str, Any]


class CharterDocument(TypedDict, total=False):
    workflows: dict[Id, Workflow]
    objectives: Objectives
    event_types: list[EventType]
    keep_foreign_bundles: bool
    retention: RetentionRules
    sampling: SamplingRules


@cache
def charter_schema() -> Schema:
    return Schema({"title": "charter"} | schema_of(CharterDocument), settings=True)


class Charter:
    """A checked charter. Raises `Invalid`, naming the key, for anything that it does not understand."""

    def __init__(self, document: Json | None = None) -> None:
        self.document: Json = {} if document is None else document
        charter_schema().require(self.document)
        own: dict[str, DocumentType] = {}
        for position, declared in enumerate(self.document.get("event_types", ())):
            path = ("event_types", position)
            kind = event_type(declared["name"], declared["version"], declared["schema"], path)
            if own.setdefault(kind.name, kind) is not kind:
                raise Invalid(Finding("event_type", f"declares {kind.name} twice", json_path(path)))
        self.own_types = own
        self.catalog = Catalog(own.values())
        self.keep_foreign_bundles: bool = self.document.get("keep_foreign_bundles", False)
        self.retention = Policy(self.document.get("retention", {}), self.document.get("sampling"))
        self.workflows: dict[str, Workflow] = self.document.get("workflows", {})
        self._objectives = list(objectives_in(self.document.get("objectives", {}), None))
        for name in sorted(self.workflows):
            self._objectives += objectives_in(self.workflows[name].get("objectives", {}), name)
        for objective in self._objectives:
            self._require_possible(objective)

    def workflow(self, name: str | None) -> Workflow:
        return self.workflows.get(name or "", {})

    def objectives(self, workflow: str | None = None) -> list[Objective]:
        """All of them, or those that a workflow is held to: its own, and those over all runs."""
        return [each for each in self._objectives if workflow is None or each.workflow in (None, workflow)]

    def _require_possible(self, objective: Objective) -> None:
        name, sli = objective.workflow, objective.sli
        place = json_path((*(("workflows", name) if name else ()), "objectives", sli))
        if objective.target != objective.target:  # TOML has `nan`, which passes every bound.
            raise Invalid(Finding("schema", "must be a number", place, "type"))
        # The empty table stands for the workflows that the charter does not declare.
        covered = [self.workflows[name]] if name else [{}, *self.workflows.values()]
        lacking = [obstacle(sli, workflow) for workflow in covered]
        if all(lacking):
            who = "the workflow has no" if name else "no workflow has"
            raise Invalid(Finding("schema", f"can never be met, since {who} {lacking[-1]}", place))
