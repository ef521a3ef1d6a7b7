"""The checkout on PostgreSQL, behind several gunicorn workers, over real HTTP."""

import re
from concurrent.futures import ThreadPoolExecutor, wait
from urllib.parse import urljoin

import pytest
import requests
from sqlalchemy import select, text

from example_app.extensions import db
from example_app.shop import Purchase
from tests.example.callers import hidden_fields
from tests.support.servers import Gunicorn, wait_until

pytestmark = pytest.mark.databases("postgresql")

EMAIL = "@example.com".rjust(254, "a")  # Unlike SQLite, PostgreSQL enforces a column's length.
SENT_AGAIN = "Nothing more was bought. This checkout had already placed order {}."


class Visitor:
    """A new browser that has opened a checkout and filled it in."""

    def __init__(self, url):
        self.browser = requests.Session()
        page = self.browser.get(url, timeout=30)
        self.bookmark = page.url
        self.action = urljoin(page.url, re.search(r'action="(.*?)"', page.text)[1])
        self.form = hidden_fields(page.text) | {"email": EMAIL, "quantity": 2}

    def order(self):
        return self.browser.post(self.action, self.form, timeout=30)

    def order_unheard(self):
        """Send the form, and keep neither the redirect nor the cookies of its answer."""
        options = {"cookies": self.browser.cookies.copy(), "allow_redirects": False, "timeout": 30}
        return requests.post(self.action, self.form, **options)

    def orders(self):
        return listed(self.browser.get(urljoin(self.action, "/shop/orders"), timeout=30))


def listed(page):
    return [int(number) for number in re.findall(r"<tr>\s*<td>(\d+)</td>", page.text)]


def message(page):
    words = re.search(r'(?s)role="status">(.*?)</p>', page.text)[1]
    return " ".join(re.sub(r"<.*?>", "", words).split())


def double_click(visitor):
    """Send the form twice. Each worker serves one request at a time, so two have it at once."""
    waiting = text("SELECT 1 FROM pg_locks WHERE relation = 'purchases'::regclass AND NOT granted")
    with ThreadPoolExecutor() as pool, db.engine.begin() as blocker:
        blocker.execute(text("LOCK TABLE purchases"))
        first = pool.submit(visitor.order_unheard)
        wait_until(lambda: blocker.scalar(waiting))
        second = pool.submit(visitor.order)
        assert not wait([first, second], timeout=0.5).done
    assert first.result().status_code == 303
    return second.result()


def test_each_visitor_gets_one_order_and_is_told_which(app):
    environment = {"SECRET_KEY": "only for this test"}
    with Gunicorn("example_app:create_app()", env=environment, workers=3, preload=True) as server:
        hasty = Visitor(f"{server.url}/shop/")
        page = double_click(hasty)
        assert page.history[0].headers["Idempotent-Replayed"] == "true"
        assert message(page).startswith(SENT_AGAIN.format(1))
        assert listed(page) == [1]

        unlucky = Visitor(f"{server.url}/shop/")
        unlucky.order_unheard()
        assert unlucky.orders() == [2]
        assert message(unlucky.order()).startswith(SENT_AGAIN.format(2))

        db.session.execute(text("UPDATE idempotency_records SET written_at = written_at - 600000"))
        db.session.commit()
        page = hasty.order()
        assert "Idempotent-Replayed" not in page.history[0].headers
        assert message(page).startswith(SENT_AGAIN.format(1))

        page = Visitor(hasty.bookmark).order()
        assert (message(page), listed(page)) == ("Thank you. Order 3 is confirmed.", [3])
    assert db.session.scalars(select(Purchase.email)).all() == [EMAIL] * 3
