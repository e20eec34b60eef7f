"""What the model is told. It is made of fixed sentences and closed codes, and never of an exception's text."""

import re

import msgspec

from tallystick.agent.stops import Done, Mismatch, Refused, Stopped, classify
from tallystick.contract.findings import Json

_DONE = "It was done, and confirmed."
_REPEATED = "It had been done already, and was not done a second time."
_REFUSED = "This call was refused, and changed nothing. Tell the user why. Do not work around the refusal."
_REFUSED_BY_CAUSE = {
    "already_committed": "This operation is already committed, by an earlier call with another caller or other "
    "arguments. It was not done a second time. Tell the user that it is already done. Do not try another way.",
    "ambiguous_id": "An earlier call used another spelling of this id, and is already committed or may be. This call "
    "changed nothing. Tell the user. Do not try another spelling or another way.",
}
_UNKNOWN = (
    "It may or may not have happened. Do not try another way: no other tool, and no other arguments. "
    "Only the very same call is safe to repeat. Tell the user that the outcome is not yet known."
)
_MISMATCH = "It was carried out, but the result was not what was asked for{}. Do not try again, or try another way."
_UNDONE, _LEFT = ", so it was undone", ", and a person has to look at it"


def result_of(outcome: Done | Stopped) -> Json:
    if isinstance(outcome, Done):
        message = _REPEATED if outcome.repeated else _DONE
        return {"status": "done", "message": message, "repeated": outcome.repeated, "result": _as_json(outcome.result)}
    why = {"reason": classify(outcome)[0].lower()}
    if isinstance(outcome, Mismatch):
        undone = outcome.compensation is not None
        return {"status": "mismatch", "message": _MISMATCH.format(_UNDONE if undone else _LEFT), "undone": undone} | why
    if not isinstance(outcome, Refused):
        return {"status": "unknown", "message": _UNKNOWN} | why
    if outcome.cause in _REFUSED_BY_CAUSE:
        return {"status": "refused", "message": _REFUSED_BY_CAUSE[outcome.cause], "code": outcome.cause.upper()} | why
    if why["reason"].startswith("policy_denied") and re.fullmatch("[A-Z][A-Z0-9_]{1,63}", outcome.detail):
        why["code"] = outcome.detail
    return {"status": "refused", "message": _REFUSED} | why


def _as_json(result: object) -> object:
    """A result that the framework failed to serialise would make an effect that is done look like an error."""
    try:
        return msgspec.json.decode(msgspec.json.encode(result))
    except Exception:
        return None
