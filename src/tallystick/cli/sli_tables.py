"""SLIs laid out for a terminal, and for a spreadsheet."""

from collections.abc import Iterator, Sequence

from tallystick.cli.terminal import dollars, say, table
from tallystick.contract.findings import Json
from tallystick.contract.objectives import COST
from tallystick.contract.text import percent, plural

_SIDE_BY_SIDE = 4
_COUNTS = ("runs_under_way", "unresolved_effects", "runs_of_unknown_cost", "unpriced_calls")


def say_slis(title: str, measured: Json) -> None:
    def rows() -> Iterator[tuple[str, ...]]:
        for name, ratio in measured["slis"].items():
            by_operation = measured["by_operation"].get(name)
            once = _value(name, by_operation["value"]) if by_operation else ""
            yield name, _value(name, ratio["value"]), _parts(ratio), once

    table((f"{title}: {plural(measured['runs'], 'run')}", "VALUE", "OF", "BY OPERATION"), rows())
    causes = ", ".join(f"{count:,} {cause}" for cause, count in measured["unauthorized_effects"].items() if count)
    if causes:
        say(f"Unauthorized effects, by their policy decision: {causes}.", "red")
    say(
        f"Unresolved effects: {measured['unresolved_effects']:,}.",
        "yellow" if measured["unresolved_effects"] else None,
    )
    if measured["open_mismatches"]:
        say(f"Mismatches that were neither compensated nor corrected: {measured['open_mismatches']:,}.", "red")
    if measured["runs_under_way"]:
        say(f"Runs under way, and so not yet eligible: {measured['runs_under_way']:,}.")
    if measured["runs_of_unknown_cost"]:
        say(f"Runs of unknown cost: {measured['runs_of_unknown_cost']:,}.", "yellow")
    if measured["unpriced_calls"]:
        say(f"Model calls with no known price: {measured['unpriced_calls']:,}.", "yellow")
    if measured["objectives"]:
        say()
        table(("OBJECTIVE", "OF", "TARGET", "VALUE", "STATUS"), map(_objective_row, measured["objectives"]))


def say_groups(groups: list[Json], by: Sequence[str]) -> None:
    """Releases side by side, apart for each value of the other groupings. Other groups one after another."""
    others = [name for name in by if name != "release"]
    titled: dict[str, list[Json]] = {}
    for group in _ordered(groups, by):
        titled.setdefault(", ".join(f"{name} {group[name] or 'unknown'}" for name in others), []).append(group)
    for title, alike in titled.items():
        if "release" not in by:
            say_slis(title, alike[0])
            say()
            continue
        for start in range(0, len(alike), _SIDE_BY_SIDE):
            _compare(title, alike[start : start + _SIDE_BY_SIDE], [None, *alike][start:])
            say()
    if "release" in by and groups:
        say("In brackets: the change from the release before, rates in points. Releases in full, for --release:")
        for release in dict.fromkeys(group["release"] for alike in titled.values() for group in alike):
            say(f"  {release or 'unknown'}")
        say()


def csv_rows(measured: Json, by: Sequence[str]) -> Iterator[list[object]]:
    """With groups there is no row of totals, so that a column adds up."""
    keys, parts = [*by, *(["first_started_at"] if by else []), "runs"], ("value", "numerator", "denominator")
    names = (sli if part == "value" else f"{sli}_{part}" for sli in measured["slis"] for part in parts)
    yield [*keys, *names, *_COUNTS, "objectives_met", "objectives_missed", "objectives_unknown"]
    for row in _ordered(measured["groups"], by) if by else [measured]:
        statuses = [each["status"] for each in row["objectives"]]
        yield [
            *(row[key] for key in keys),
            *(ratio[part] for ratio in row["slis"].values() for part in parts),
            *(row[name] for name in _COUNTS),
            *map(statuses.count, ("met", "missed", "unknown")),
        ]


def scope_of(objective: Json) -> str:
    return objective["workflow"] or "all workflows"


def _ordered(groups: list[Json], by: Sequence[str]) -> list[Json]:
    """A digest's order means nothing, so releases go by when each first appeared."""

    def key(group: Json) -> list[str]:
        return [*(group[name] or "" for name in by if name != "release"), group["first_started_at"]]

    return sorted(groups, key=key)


def _compare(title: str, releases: list[Json], before: Sequence[Json | None]) -> None:
    def rows() -> Iterator[list[str]]:
        yield ["first run (UTC)", *(each["first_started_at"][:16].replace("T", " ") for each in releases)]
        yield ["runs", *(f"{each['runs']:,}" for each in releases)]
        for sli in releases[0]["slis"]:
            yield [sli, *(_compared(sli, each, earlier) for each, earlier in zip(releases, before, strict=False))]
            yield ["", *(f"  {_parts(each['slis'][sli])}" for each in releases)]
        for name in _COUNTS:
            yield [name, *(f"{each[name]:,}" for each in releases)]
        statuses = [{(o["sli"], scope_of(o)): _status(o) for o in each["objectives"]} for each in releases]
        for sli, scope in dict.fromkeys(key for each in statuses for key in each):
            yield [f"objective: {sli} of {scope}", *(each.get((sli, scope), "-") for each in statuses)]

    table([title or "RELEASE", *((each["release"] or "unknown")[:19] for each in releases)], rows())


def _compared(sli: str, release: Json, earlier: Json | None) -> str:
    value, was = release["slis"][sli]["value"], earlier["slis"][sli]["value"] if earlier else None
    if value is None or was is None:
        return _value(sli, value)
    change = f"{value - was:+,.4f}" if sli == COST else f"{100 * (value - was):+.2f}"
    return f"{_value(sli, value)} ({change})"


def _objective_row(objective: Json) -> tuple[str, ...]:
    sli, bound = objective["sli"], "min" if "min" in objective else "max"
    amount = f"${objective[bound]:,.12g}" if sli == COST else f"{100 * objective[bound]:.12g}%"
    target = f"{'at least' if bound == 'min' else 'at most'} {amount}"
    status = _status(objective) + (f": {objective['reason']}" if objective["reason"] else "")
    return sli, scope_of(objective), target, _value(sli, objective["value"]), status


def _status(objective: Json) -> str:
    return "met" if objective["status"] == "met" else str(objective["status"]).upper()


def _parts(ratio: Json) -> str:
    numerator = ratio["numerator"]
    return f"{dollars(numerator) if isinstance(numerator, float) else f'{numerator:,}'} / {ratio['denominator']:,}"


def _value(sli: str, value: float | None) -> str:
    if value is None:
        return "-"
    return dollars(value) if sli == COST else percent(value)
