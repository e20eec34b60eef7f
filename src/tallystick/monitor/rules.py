"""A charter's alerts as a rule file for Prometheus, over the series in `metrics`."""

import json
from collections.abc import Iterator

from tallystick.contract.charter import Charter
from tallystick.contract.objectives import Objective
from tallystick.evidence import alerts

_REFRESHED = "tallystick_monitor_refresh_timestamp_seconds"


def rules(charter: Charter) -> str:
    lines = ["# Made by `tallystick rules`. Make it again when the charter's objectives change."]
    lines += ["groups:", "  - name: tallystick", "    rules:"]
    for name in alerts.OFFENCES:
        expression = f'tallystick_recent_offences{{kind="{name}"}} > 0'
        lines += _rule(name, expression, "page", alerts.offence_summary(name, "{{ $value }}"))
    for name, alert in alerts.OPEN_EFFECT_ALERTS.items():
        # The series is absent while a restarted monitor reads the log, and that must not resolve the alert.
        expression = f'last_over_time(tallystick_runs_with_open_effect{{kind="{name}"}}[1h]) > 0'
        lines += _rule(name, expression, "page", alert.format_summary("{{ $value }}"))
    for objective in charter.objectives():
        for burn, threshold in alerts.thresholds(objective):
            conditions = (
                *(f"({_rate(objective, window)} > {threshold!r})" for window in (burn.long, burn.short)),
                f"({_series('traffic', objective, burn.long)} >= {alerts.min_traffic(objective)})",
            )
            expression = " and ignoring (window) ".join(conditions)
            labels = {"sli": objective.sli} | ({"workflow": objective.workflow} if objective.workflow else {})
            lines += _rule(burn.name, expression, burn.severity, alerts.burn_summary(objective, burn), **labels)
    # Silence must not pass for health.
    silent = f"absent({_REFRESHED}) or time() - {_REFRESHED} > 120"
    lines += _rule("monitor_failing", silent, "page", "the log is not being read, so alerts may be missed", wait="3m")
    behind = "tallystick_monitor_complete == 0"
    lines += _rule("monitor_behind", behind, "ticket", "the figures do not cover the whole log", wait="30m")
    return "\n".join(lines) + "\n"


def _series(name: str, objective: Objective, window: str) -> str:
    return f'tallystick_window_{name}{{workflow="{objective.workflow or ""}",sli="{objective.sli}",window="{window}"}}'


def _rate(objective: Objective, window: str) -> str:
    return f"{_series('bad', objective, window)} / {_series('denominator', objective, window)}"


def _rule(name: str, expression: str, severity: str, summary: str, wait: str = "", **labels: str) -> Iterator[str]:
    """JSON is also YAML, so its quoting serves."""
    yield f"      - alert: Tallystick{name.title().replace('_', '')}"
    yield f"        expr: '{expression}'"
    if wait:
        yield f"        for: {wait}"
    yield f"        labels: {json.dumps({'severity': severity} | labels)}"
    yield f"        annotations: {json.dumps({'summary': summary})}"
