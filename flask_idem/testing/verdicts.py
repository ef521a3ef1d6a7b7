"""Judges what two sends of one request show about its route."""

from collections.abc import Collection
from enum import StrEnum
from typing import NamedTuple

from .send import Send


class Heading(StrEnum):
    """The possible verdicts, as the summary words them and in its order."""

    REPLAYED = "The retry got the stored answer, and wrote nothing"
    REFUSED = "Both sends were refused alike, and the retry wrote nothing"
    UNGUARDED = "Sent only once, because the route has no idempotency guard"
    UNKEYED = "Sent only once, because the request could not be given a key"
    REFUSED_BEFORE_GUARD = (
        "The retry was refused before the guard, as when a request revokes its own login"
    )
    OTHER = "The retry did not get the first answer"
    WROTE_AGAIN = "The retry wrote to the database"


class Verdict(NamedTuple):
    """The heading under which a route is reported, and the reason for it."""

    heading: Heading
    detail: str = ""


def judge(first: Send, second: Send | None, ignored_tables: Collection[str]) -> Verdict:
    """Compare a request's two sends. ``second`` is ``None`` if it was sent only once."""
    if second is None:
        return _judge_single(first)
    statuses = f"{_describe_result(first)}, then {_describe_result(second)}"
    if tables := ", ".join(table for table in second.tables if table not in ignored_tables):
        ran = "did not run" if second.kind in (None, "replayed") else "ran"
        return Verdict(Heading.WROTE_AGAIN, f"table {tables}; the view {ran} again; {statuses}")
    is_same = first.status == second.status
    if second.kind == "replayed" and is_same:
        return Verdict(Heading.REPLAYED)
    if first.kind == "completed" and second.kind in (None, "unauthenticated"):
        return Verdict(Heading.REFUSED_BEFORE_GUARD, statuses)
    if is_same and first.kind == second.kind and first.kind not in ("completed", "failed"):
        by = {None: "before the guard", "refused": "by the view"}.get(first.kind, "by the guard")
        return Verdict(Heading.REFUSED, f"{_describe_result(first)} {by}")
    if first.outcome and second.outcome and first.outcome.record_id != second.outcome.record_id:
        statuses += ", because scope named another caller the second time"
    return Verdict(Heading.OTHER, statuses)


def _judge_single(send: Send) -> Verdict:
    """Explain why a request was sent only once."""
    if send.route is None:
        return Verdict(Heading.UNGUARDED, "exempt" if send.is_exempt else "")
    if not send.route.terms.stores:
        return Verdict(Heading.UNGUARDED, "its options or settings switch replay off")
    if not send.is_keyed:
        return Verdict(Heading.UNKEYED, f"its key belongs in {send.route.terms.policy.key}")
    return Verdict(Heading.OTHER, f"{_describe_result(send)}, so it was sent once")


def _describe_result(send: Send) -> str:
    if send.error:
        return f"raised {type(send.error).__name__}"
    is_guards_own = send.kind not in (None, "completed", "replayed", "refused", "failed")
    return f"{send.status} ({send.kind})" if is_guards_own else str(send.status)
