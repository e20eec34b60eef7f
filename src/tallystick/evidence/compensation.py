"""Which of a run's mismatched effects still need attention.

No record links a compensation to its effect, and its operation id is keyed. The link is derived: the same run commits
it afterwards on the same resource, and it is either named `ACTION_compensation` or nested in the effect's tool call.
"""

from collections.abc import Mapping, Sequence

from tallystick.contract.vocabulary import compensation_of
from tallystick.evidence.effects import Effect
from tallystick.evidence.receipt import ReceiptFacts
from tallystick.evidence.summary import Summary


def find_open_mismatches(run_id: str, summary: Summary, effects: Sequence[Effect]) -> dict[str, str]:
    """Return the operation id, by effect id, of each own mismatch that was neither compensated nor later matched."""
    own_effects = [effect for effect in effects if effect.counted_in == run_id]
    mismatches = [effect.facts for effect in own_effects if effect.mismatched and not effect.confirmed]
    if not mismatches:
        return {}
    parent_spans = {link[1:17]: link[17:] for link in sorted(summary.links)}
    tool_spans = dict(sorted((each.decision_id, each.tool) for each in summary.decisions if each.tool))
    open_mismatches = {facts.effect_id: facts for facts in mismatches}
    # One compensation closes one mismatch: the latest that it can belong to.
    for candidate in sorted((each.facts for each in own_effects if each.confirmed), key=_get_commit_time):
        compensated = [
            facts for facts in open_mismatches.values() if _is_compensation(candidate, facts, tool_spans, parent_spans)
        ]
        if compensated:
            del open_mismatches[max(compensated, key=_get_commit_time).effect_id]
    return {effect_id: facts.operation for effect_id, facts in open_mismatches.items()}


def _get_commit_time(facts: ReceiptFacts) -> int:
    return facts.commit.at


def _is_compensation(
    candidate: ReceiptFacts, original: ReceiptFacts, tool_spans: Mapping[str, str], parent_spans: Mapping[str, str]
) -> bool:
    is_erased = not (candidate.tenant and original.tenant)
    is_same_resource = is_erased or (candidate.tenant, candidate.resource) == (original.tenant, original.resource)
    if not is_same_resource or candidate.run_id != original.run_id or candidate.commit.at < original.commit.at:
        return False
    original_span = tool_spans.get(original.decision_id)
    if original_span and parent_spans.get(tool_spans.get(candidate.decision_id, "")) == original_span:
        return True
    return candidate.action == compensation_of(original.action)
