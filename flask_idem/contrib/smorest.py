"""Adds keys, errors and the replay header to flask-smorest's OpenAPI documents."""

from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from functools import reduce
from typing import Any

from flask import Flask

from ..config.terms import Mode, Terms
from ..errors import RETRYABLE, Reason
from ..policies import FormField, Header, Policy
from ..routing.routes import routes_of, write_routes
from ..wire.forms import FORM_TYPES
from ..wire.responses import REPLAY_HEADER

Node = dict[str, Any]

_MEANINGS: dict[Reason, str] = {
    "missing": "no key was sent",
    "malformed": "the key is malformed",
    "bad_body": "the body is cut short or nested too deeply",
    "unauthenticated": "the caller is not authenticated",
    "body_too_large": "the body is too large",
    "in_progress": "a request with this key is still running, so retry",
    "reused": "this key belongs to a different request",
    "outcome_unknown": "an earlier attempt may have taken effect, so do not retry",
    "not_stored": "the request has run but its response was not stored, so do not retry",
    "already_sent": "this form has been sent and answered before, so do not retry",
    "unavailable": "the database is unavailable, so retry",
}


def document_apis(app: Flask) -> None:
    """Hook into each flask-smorest ``Api`` of the app, unless that has been done already."""
    for entry in app.extensions.get("flask-smorest", {}).get("apis", {}).values():
        api = entry["ext_obj"]
        if api.spec is not None and "to_dict" not in vars(api.spec):
            # Amend the document only when it is read, since routes may be added until then.
            api.spec.to_dict = _wrap_to_dict(app, api, api.spec.to_dict)


def _wrap_to_dict(app: Flask, api: Any, to_dict: Callable[[], Node]) -> Callable[[], Node]:
    """Wrap a spec's ``to_dict`` so that it returns a copy which describes the guarded routes."""

    def to_amended_dict() -> Node:
        document = deepcopy(to_dict())
        writer = (_Swagger if api.spec.openapi_version.major < 3 else _OpenApi)(document)
        paths, seen = document.get("paths", {}), set()
        for rule, method in write_routes(app):
            path = api.flask_plugin.flaskpath2openapi(rule.rule)
            operation = paths.get(path, {}).get(method.lower())
            if operation is None or (path, method) in seen:
                continue
            seen.add((path, method))
            route = routes_of(app).check(app, rule.endpoint, method)
            if route and route.terms.reads_key:
                writer.describe(operation, route.terms)
        return document

    return to_amended_dict


class _OpenApi:
    """Edits an OpenAPI 3 document in place. ``_Swagger`` overrides what differs in OpenAPI 2."""

    def __init__(self, document: Node) -> None:
        self._document = document

    def describe(self, operation: Node, terms: Terms) -> None:
        """Add the key, the replay header and the guard's errors to one operation."""
        responses = operation.setdefault("responses", {})
        for status, response in responses.items():
            if str(status).startswith(("2", "3")):
                responses[status] = self._dereference(response)
                responses[status].setdefault("headers", {})[REPLAY_HEADER] = self.with_schema(
                    {"description": "Present if this is an earlier request's stored answer."},
                    {"type": "string", "enum": ["true"]},
                )
            if terms.policy.replay_field and str(status).startswith("2"):
                self._describe_replay_field(responses[status], terms.policy.replay_field)
        policy = terms.policy
        # If the key may be in a header or in a form, neither of the two is required by itself.
        is_required = terms.required and not (
            policy.for_forms or terms.options.get("document_as_optional")
        )
        self._describe_key(operation, policy, is_required)
        if policy.for_forms and self.takes_form(operation):
            self._describe_key(operation, policy.for_forms, required=False)
        self._describe_errors(responses, terms)

    def _describe_replay_field(self, response: Node, name: str) -> None:
        for holder in response.get("content", {"": response}).values():
            schema = self._dereference(holder.get("schema", {}))
            if "properties" in schema and name not in schema["properties"]:
                schema["properties"][name] = {"type": "boolean", "description": "True in a replay."}
                holder["schema"] = schema

    def _describe_key(self, operation: Node, policy: Policy, required: bool) -> None:
        description = f"Makes the request safe to retry: {policy.key_format}."
        if not isinstance(policy.key, Header):
            field = {
                "type": "object",
                "properties": {policy.key.name: {"description": description}},
            }
            extend = self.extend_form if isinstance(policy.key, FormField) else self.extend_body
            extend(operation, field | ({"required": [policy.key.name]} if required else {}))
            return
        header = {"name": policy.key.name, "in": "header", "required": required}
        schema = {"type": "string", "pattern": f"^(?:{policy.key_pattern})$"}
        others = [
            parameter
            for parameter in operation.get("parameters", [])
            if (parameter.get("in"), parameter.get("name", "").lower())
            != ("header", policy.key.name.lower())
        ]
        operation["parameters"] = [
            *others,
            self.with_schema(header | {"description": description}, schema),
        ]

    def _describe_errors(self, responses: Node, terms: Terms) -> None:
        policy = terms.policy
        absent = {
            "missing": not terms.required,
            "reused": policy.changed_request_is_new,
            "already_sent": (policy.for_forms or policy).resend_window is None,
            "outcome_unknown": terms.mode is Mode.ATOMIC,
        }
        by_status = defaultdict(list)
        for reason in _MEANINGS:
            if not absent.get(reason):
                by_status[str(getattr(policy, reason).status)].append(reason)
        for status, reasons in by_status.items():
            response = responses[status] = self._dereference(responses.get(status, {}))
            lines = [
                f"`{getattr(policy, reason).code}`: {_MEANINGS[reason]}." for reason in reasons
            ]
            response["description"] = "\n\n".join(
                filter(None, [response.get("description"), *lines])
            )
            if RETRYABLE.intersection(reasons):
                response.setdefault("headers", {})["Retry-After"] = self.with_schema(
                    {"description": "Seconds to wait before retrying."}, {"type": "integer"}
                )
            error_format = policy.error_format
            self.add_body(response, error_format.content_type, deepcopy(dict(error_format.schema)))

    def _dereference(self, node: Node) -> Node:
        """Replace a ``$ref`` with a copy of its target, so that edits do not affect other users."""
        if "$ref" not in node:
            return node
        return deepcopy(reduce(dict.__getitem__, node["$ref"].split("/")[1:], self._document))

    def with_schema(self, node: Node, schema: Node) -> Node:
        """Return a header or a parameter with its schema added."""
        return node | {"schema": schema}

    def add_body(self, response: Node, content_type: str, schema: Node) -> None:
        """Add ``schema`` as one of the bodies that a response may have."""
        media = response.setdefault("content", {}).setdefault(content_type, {})
        _combine(media, "anyOf", schema)

    def extend_body(self, operation: Node, schema: Node) -> None:
        """Add the properties of ``schema`` to the operation's JSON request body."""
        content = operation.setdefault("requestBody", {}).setdefault("content", {})
        _combine(content.setdefault("application/json", {}), "allOf", schema)

    def takes_form(self, operation: Node) -> bool:
        in_swagger = any(each.get("in") == "formData" for each in operation.get("parameters", []))
        content = operation.get("requestBody", {}).get("content", {})
        return in_swagger or any(name in content for name in FORM_TYPES)

    def extend_form(self, operation: Node, schema: Node) -> None:
        """Add the one property of ``schema`` to the operation's form."""
        content = operation.setdefault("requestBody", {}).setdefault("content", {})
        for media_type in [name for name in FORM_TYPES if name in content] or FORM_TYPES[:1]:
            _combine(content.setdefault(media_type, {}), "allOf", schema)


class _Swagger(_OpenApi):
    """Edits an OpenAPI 2 document, which has no ``anyOf`` and no schema for each media type."""

    def with_schema(self, node: Node, schema: Node) -> Node:
        return node | schema

    def add_body(self, response: Node, content_type: str, schema: Node) -> None:
        response.setdefault("schema", schema)

    def extend_body(self, operation: Node, schema: Node) -> None:
        parameters = operation.setdefault("parameters", [])
        body = next((parameter for parameter in parameters if parameter.get("in") == "body"), None)
        if body is None:
            parameters.append(body := {"name": "body", "in": "body"})
        _combine(body, "allOf", schema)

    def extend_form(self, operation: Node, schema: Node) -> None:
        ((name, field),) = schema["properties"].items()
        field |= {
            "name": name,
            "in": "formData",
            "type": "string",
            "required": "required" in schema,
        }
        others = [p for p in operation.get("parameters", []) if p.get("name") != name]
        operation["parameters"] = [*others, field]


def _combine(holder: Node, keyword: str, schema: Node) -> None:
    """Set the schema of ``holder``. If it has one, join the two with ``anyOf`` or ``allOf``."""
    holder["schema"] = {keyword: [holder["schema"], schema]} if "schema" in holder else schema
