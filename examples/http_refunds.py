"""Recipe: the target is an HTTP API with idempotency keys that expire, and results that stay pending for a while."""

import json
import urllib.error
import urllib.parse
import urllib.request

import tallystick


def whole_cents(proposal):
    """What `observe` should then show. Raising here refuses the proposal before anything happens."""
    if type(proposal["cents"]) is not int:
        raise TypeError
    return {"cents": proposal["cents"]}


def refund_action(api, *, key_lifetime=23 * 3600, timeout=30, settle=10):
    def call(path, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        with urllib.request.urlopen(urllib.request.Request(api + path, data, headers or {}), timeout=timeout) as reply:
            return json.load(reply)

    def commit(request):
        # The key also goes in the metadata, where it can still be found after the API has forgotten it.
        refund = {"charge": request.resource, "amount": request.proposal["cents"]}
        refund["metadata"] = {"key": request.idempotency_key}
        try:
            return call("/refunds", refund, {"Idempotency-Key": request.idempotency_key})
        except urllib.error.HTTPError as error:
            error.close()
            if error.code in (400, 401, 402, 403, 404):  # A definite no. A 409, a 5xx or a timeout is not one.
                raise tallystick.Declined from None
            raise

    def observe(request):
        for refund in call("/refunds?" + urllib.parse.urlencode({"charge": request.resource})):
            if refund["metadata"].get("key") == request.idempotency_key:
                if refund["status"] == "pending":
                    return tallystick.PENDING
                return {"cents": refund["amount"] if refund["status"] == "succeeded" else 0}
        return None

    return tallystick.Action(
        "refund",
        commit=commit,
        observe=observe,
        expect=whole_cents,
        policy=lambda request: 0 < request.proposal["cents"] <= 5000,
        key_lifetime=key_lifetime,  # A little less than the API promises. After it, nothing is sent again.
        timeout=timeout,
        settle=settle,
    )
