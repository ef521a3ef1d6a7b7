"""The exception by which the console answers with a page of explanation."""


class Refusal(Exception):
    """Ends a request with a status, a heading and advice.

    It is no ``HTTPException``, because the app's handler for a status would take that from us.
    """

    def __init__(self, status: int, heading: str, advice: str) -> None:
        super().__init__(advice)
        self.status = status
        self.heading = heading
        self.advice = advice


class BadInput(Refusal):
    """Says what is wrong with one field of a form or a query."""

    def __init__(self, field: str, advice: str) -> None:
        super().__init__(400, "That cannot be used", advice)
        self.field = field
