"""What Flask 3.2 changes in the methods that we wrap, played by a subclass on earlier versions."""

import inspect

import pytest
from flask import Flask, abort

from tests.support.bank import Gate, is_replay

pytestmark = pytest.mark.databases("sqlite")

CONTEXT = object()


class NextFlask(Flask):
    def full_dispatch_request(self):
        try:
            try:
                answer = self.preprocess_request(CONTEXT) or self.dispatch_request(CONTEXT)
            except Exception as error:
                answer = self.handle_user_exception(error)
            return self.finalize_request(answer)
        except Exception as error:
            return self.handle_exception(CONTEXT, error)

    def preprocess_request(self, ctx):
        assert ctx is CONTEXT
        return super().preprocess_request()

    def dispatch_request(self, ctx):
        assert ctx is CONTEXT
        return super().dispatch_request()

    def handle_exception(self, ctx, error):
        assert ctx is CONTEXT
        return super().handle_exception(error)

    def do_teardown_request(self, *arguments):
        try:
            super().do_teardown_request(*arguments)
        except BaseException as error:
            raise BaseExceptionGroup("Errors during request teardown", [error]) from None


@pytest.fixture(autouse=True)
def next_flask(monkeypatch):
    if "ctx" not in inspect.signature(Flask.dispatch_request).parameters:
        monkeypatch.setattr("tests.support.bank.Flask", NextFlask)


def test_the_context_is_passed_on(make_bank):
    bank = make_bank(TESTING=False)
    endings = iter([lambda: 1 / 0, lambda: abort(503), dict])
    bank.route(atomic=True)(lambda: bank.pay() and next(endings)())
    assert [bank.post().status_code for _ in range(3)] == [500, 503, 200]
    assert (is_replay(bank.post()), bank.amounts()) == (True, [5])


def test_an_attempt_that_is_overtaken_in_teardown(make_bank):
    bank, gate = make_bank(), Gate()
    bank.app.teardown_request(lambda _: bank.session.commit())
    bank.route()(lambda: gate.wait() or (bank.add() and {"run": bank.runs}))
    with gate.holding(bank.post) as overtaken:
        bank.lapse_reservations()
        bank.post()
    assert (is_replay(overtaken.result()), bank.amounts()) == (True, [5])
