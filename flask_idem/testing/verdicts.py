"""What two sends of one request show about its route."""

from enum import StrEnum
from typing import NamedTuple

from .send import Send


class Heading(StrEnum):
    REPLAYED = "Replayed cleanly"
    REFUSED = "Refused twice, and wrote nothing the second time"
    TURNED_AWAY = "The retry was turned away, as when the first send revokes its credentials"
    OTHER = "Not replayed"
    UNPROTECTED = "Not protected"
    WROTE_AGAIN = "Wrote again"


class Verdict(NamedTuple):
    heading: Heading
    detail: str = ""


def judge(first: Send, second: Send | None) -> Verdict:
    if second is None:
        return _judge_single(first)
    statuses = f"{_ending(first)}, then {_ending(second)}"
    if tables := ", ".join(second.tables):
        where = "outside the guard" if second.kind in (None, "replayed") else "in a second run"
        return Verdict(Heading.WROTE_AGAIN, f"to {tables}, {where}: {statuses}")
    is_same = first.status == second.status
    if second.kind == "replayed" and is_same:
        return Verdict(Heading.REPLAYED)
    if first.kind == "completed" and second.kind in (None, "unauthenticated"):
        return Verdict(Heading.TURNED_AWAY, statuses)
    if is_same and first.kind == second.kind and first.kind not in ("completed", "failed"):
        by = {None: "before the guard", "refused": "by the view"}.get(first.kind, "by the guard")
        return Verdict(Heading.REFUSED, f"{_ending(first)} {by}")
    if first.outcome and second.outcome and first.outcome.record_id != second.outcome.record_id:
        statuses += ", for scope gave another caller"
    return Verdict(Heading.OTHER, statuses)


def _judge_single(send: Send) -> Verdict:
    if send.route is None:
        return Verdict(Heading.UNPROTECTED)
    if not send.route.terms.stores:
        return Verdict(Heading.UNPROTECTED, "its options or settings store nothing")
    if not send.is_keyed:
        return Verdict(Heading.UNPROTECTED, f"no room for {send.route.terms.policy.key}")
    return Verdict(Heading.OTHER, f"{_ending(send)}, so it was sent once")


def _ending(send: Send) -> str:
    if send.error:
        return f"raised {type(send.error).__name__}"
    is_guards_own = send.kind not in (None, "completed", "replayed", "refused", "failed")
    return f"{send.status} ({send.kind})" if is_guards_own else str(send.status)
