"""The shop's clients, of which some never retry and some send messages in place of requests."""

import json
from concurrent.futures import wait
from functools import partial

from tests.soak.clients import GIVE_UP_SECONDS, Answer, Clients, send
from tests.soak.orders.plan import MESSAGES
from tests.support.processes import wait_until


class Shoppers(Clients):
    def __init__(self, servers, injector, broker):
        super().__init__(servers, injector)
        self._broker = broker

    def perform(self, checkout):
        self._injector.prepare(checkout)
        if checkout.path in MESSAGES:
            self._publish_twice(checkout)
        elif checkout.retries:
            super().perform(checkout)
        else:
            self._send_once(checkout)

    def _send_once(self, checkout):
        server = next(self._servers_in_turn())
        request = self._senders.submit(send, checkout, server)
        if checkout.fault:
            self._injector.inject(checkout, server, request)
        wait([request])

    def _publish_twice(self, checkout):
        """Publish the message's copies at once, and one more when those are acknowledged."""
        message = {"topic": checkout.path, **checkout.postings[0]._asdict()}
        deliveries = [self._broker.publish(message) for _ in range(checkout.copies)]
        if checkout.fault:
            self._injector.inject(checkout, None, None)
        try:
            for delivery in deliveries:
                self._await_acknowledgement(checkout, delivery)
            self._await_acknowledgement(checkout, self._broker.publish(message))
        except TimeoutError:
            checkout.given_up = self._has_given_up = True

    def _await_acknowledgement(self, checkout, delivery):
        seconds = 0 if self._has_given_up else GIVE_UP_SECONDS
        status, body = wait_until(partial(self._broker.acknowledgement, delivery), seconds)
        checkout.answers.append(Answer(status, json.dumps(body).encode()))
