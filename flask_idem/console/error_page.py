"""Defines the exceptions that the console renders as error pages."""


class ErrorPage(Exception):
    """Ends a console request with an error page that has a heading, advice and any link.

    It is not an ``HTTPException``, because the app's own handler for that status would then run in
    place of ours.
    """

    def __init__(self, status: int, heading: str, advice: str, link: str | None = None) -> None:
        super().__init__(advice)
        self.status = status
        self.heading = heading
        self.advice = advice
        self.link = link


class BadInput(ErrorPage):
    """Says what is wrong with one field of a form or a query."""

    def __init__(self, field: str, advice: str) -> None:
        super().__init__(400, "That cannot be used", advice)
        self.field = field
