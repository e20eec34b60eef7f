"""A policy in Cedar, through cedarpy. The rule that decides gives the reason code and the obligations."""

import hashlib

import cedarpy

import tallystick

POLICIES = """
@id("small_refund")
permit (principal, action == Action::"refund", resource)
when { context.cents > 0 && context.cents <= 5000 };

@id("large_refund")
permit (principal, action == Action::"refund", resource)
when { context.cents > 5000 && context.cents <= 100000 };

@id("suspended_shop")
forbid (principal, action, resource) when { context.tenant == "shop-suspended" };
"""
OBLIGATIONS = {"large_refund": ["human_approval"]}
DIGEST = "sha256:" + hashlib.sha256(POLICIES.encode()).hexdigest()


def policy(request):
    # Entities are given as objects, and never built as text, so that an order's id cannot become Cedar syntax.
    asked = {
        "principal": {"type": "User", "id": request.caller or request.agent},
        "action": {"type": "Action", "id": request.action},
        "resource": {"type": "Order", "id": request.resource},
        "context": {"cents": request.proposal["cents"], "tenant": request.tenant},
    }
    result = cedarpy.is_authorized(asked, POLICIES, [])
    # Cedar skips a rule that fails to evaluate, and that rule may have been the forbid.
    if result.diagnostics.errors:
        return tallystick.Decision(False, "POLICY_ERROR", version="1.0.0", digest=DIGEST)
    rules = sorted(result.diagnostics.id_annotations_by_reason.values())
    obligations = [name for rule in rules for name in OBLIGATIONS.get(rule, ())]
    reason = rules[0].upper() if rules else "NO_RULE_PERMITS"
    return tallystick.Decision(result.allowed, reason, obligations, version="1.0.0", digest=DIGEST)
