"""Chooses how a policy with ``for_forms`` treats one request."""

from dataclasses import replace
from functools import lru_cache

from flask import Request

from ..policies import Policy
from .forms import FORM_TYPES


def policy_for(request: Request, policy: Policy) -> Policy:
    """Return the policy that applies to this request, with ``for_forms`` resolved.

    Only the request's headers are read.
    """
    if policy.for_forms is None:
        return policy
    is_form = request.mimetype in FORM_TYPES and policy.key.name not in request.headers
    # A browser names HTML when it submits a form itself. By default fetch accepts */*.
    wants_page = any(kind == "text/html" and quality for kind, quality in request.accept_mimetypes)
    return _combined(policy, is_form, wants_page)


@lru_cache
def _combined(policy: Policy, is_form: bool, wants_page: bool) -> Policy:
    """Build a policy whose rules suit where the key is, and whose errors suit what is accepted."""
    assert policy.for_forms is not None
    rules = policy.for_forms if is_form else policy
    errors = (policy.for_forms if wants_page else policy).error_format
    return replace(rules, name=policy.name, error_format=errors, for_forms=None)
