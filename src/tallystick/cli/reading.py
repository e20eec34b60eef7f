"""`runs`, `show` and `bundles`."""

from datetime import datetime
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tallystick.cli.options import (
    home_option,
    json_option,
    open_log,
    release_option,
    run_argument,
    since_option,
    tenant_option,
    until_option,
    workflow_option,
)
from tallystick.cli.terminal import dollars, emit_json, say, say_findings, table
from tallystick.contract.text import plural

if TYPE_CHECKING:
    from tallystick.evidence.run import RunVerdict

# What `show` prints of an event: the values of the first, and the names and values of the second.
_PLAIN = (
    *(
        "workflow_id",
        "state",
        "kind",
        "agent_id",
        "name",
        "model",
        "agent.tool.id",
        "action",
        "phase",
        "decision",
        "verdict",
    ),
    *("outcome", "status", "agent.tool.status", "reason_code", "error_code"),
)
_NAMED = {"stop_reason": "stop", "input_tokens": "in", "output_tokens": "out", "cost_usd": "usd"}
_NAMED |= {"duration_ms": "ms", "agent.tool.duration_ms": "ms"}
_DEEPEST = 20


@click.command()
@click.option("--limit", type=click.IntRange(min=0), help="At most this many.")
@since_option
@until_option
@workflow_option
@release_option
@tenant_option
@home_option
@json_option
def runs(
    limit: int | None,
    since: datetime | None,
    until: datetime | None,
    workflow: str | None,
    release: str | None,
    tenant: str | None,
    home: Path | None,
    as_json: bool,
) -> None:
    """List runs, newest first."""
    log = open_log(home)
    found = log.runs(since=since, until=until, workflow=workflow, release=release, tenant=tenant, limit=limit)
    if as_json:
        for run in found:
            emit_json(run.to_json())
    elif first := next(found, None):
        header = ("RUN", "STARTED (UTC)", "WORKFLOW", "STOP REASON", "ACCEPTED", "COST", "FINDINGS")
        table(header, map(_row, chain([first], found)))
    else:
        say("No runs.")


def _row(run: "RunVerdict") -> tuple[str, ...]:
    return (
        run.run_id,
        run.started_at.isoformat(" ")[:19],
        run.workflow or "-",
        run.stop_reason or f"({run.status})",
        "yes" if run.accepted else "no",
        dollars(run.cost),
        ", ".join(sorted({finding.check for finding in run.findings})) or "-",
    )


@click.command()
@run_argument
@home_option
@json_option
def show(run: str, home: Path | None, as_json: bool) -> None:
    """Show one run as a tree, with its effects and findings."""
    from tallystick.evidence.erasure import in_words

    trace = open_log(home).show(run)
    if as_json:
        emit_json(trace.to_json())
        return
    verdict = trace.verdict
    say(f"Run {verdict.run_id}", bold=True)
    say(f"  workflow  {verdict.workflow or 'unknown'}, release {verdict.release or 'unknown'}")
    say(f"  started   {verdict.started_at.isoformat(' ')[:19]} UTC; {verdict.stop_reason or verdict.status}")
    say(f"  outcome   {'accepted by ' + ', '.join(verdict.confirmed_by) if verdict.accepted else 'not accepted'}")
    calls = f"{plural(verdict.model_calls, 'model call')}, {plural(verdict.tool_calls, 'tool call')}"
    say(f"  cost      {dollars(verdict.cost)}; {calls}")
    say()
    for branch, (_, event) in zip(_branches([depth for depth, _ in trace.events]), trace.events, strict=True):
        words = [str(event[name]) for name in _PLAIN if name in event]
        words += (f"{label}={event[name]}" for name, label in _NAMED.items() if name in event)
        say(f"{branch}{event['event_name']}  {' '.join(words)}  [{event['span_id']}]")
    say()
    for effect in verdict.effects:
        facts = effect.facts
        by = "this run" if facts.run_id == verdict.run_id else f"run {facts.run_id}"
        say(f"  effect    {facts.effect_id}: {facts.action}, committed by {by}, policy {effect.authority}")
    for override in verdict.overrides:
        say(f"  override  {override.describe()} (intent {override.intent_id}, run {override.run_id})", "yellow")
    for effect_id in verdict.open_mismatches:
        say(f"  mismatch  {effect_id}: neither compensated nor read back as expected since", "yellow")
    for erasure in trace.erasures:
        say(f"  erased    {in_words(erasure)}")
    say_findings(verdict.findings, verdict.notes)
    say(f"{plural(len(verdict.findings), 'finding')}; the trace is {'complete' if verdict.complete else 'incomplete'}.")


def _branches(depths: list[int]) -> list[str]:
    """The lines to draw before each row, worked out from the bottom, where it is known what follows."""
    drawn = []
    continues: list[bool] = []
    for depth in (min(depth, _DEEPEST) for depth in reversed(depths)):
        continues = (continues + [False] * depth)[:depth]
        stems = "".join("│  " if more else "   " for more in continues[:-1])
        drawn.append(stems + ("├─ " if continues[-1] else "└─ ") if depth else "")
        continues[-1:] = [True] * bool(depth)
    return drawn[::-1]


@click.command()
@home_option
@json_option
def bundles(home: Path | None, as_json: bool) -> None:
    """List the bundles that were ingested, each with its verdict at the time."""
    kept = open_log(home).foreign_bundles()
    if as_json:
        for bundle in kept:
            emit_json(bundle)
    else:
        rows = (
            (b["digest"], b["received_at"], "yes" if b["intact"] else "no", ", ".join(b["checks"]) or "-") for b in kept
        )
        table(("DIGEST", "RECEIVED", "INTACT", "FINDINGS"), rows)
