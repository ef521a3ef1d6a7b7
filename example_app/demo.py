"""Start the example, show what happens to retries over real HTTP, and keep serving."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Any
from uuid import uuid4

import click
import requests
from flask import Flask, Response, request_finished, request_started

from . import console_demo, create_app, merchant, provider
from .auth import add_operator
from .database import create_tables
from .extensions import db, idem
from .loopback import HOST, serving

TIMEOUT_SECONDS = 30


@dataclass
class Client:
    url: str
    api_key: str

    def send(self, path: str, body: Any = None, key: str | None = None) -> requests.Response:
        return requests.request(
            "GET" if body is None else "POST",
            self.url + path,
            json=body,
            headers={"Authorization": f"Bearer {self.api_key}", "Idempotency-Key": key or ""},
            timeout=TIMEOUT_SECONDS,
        )

    def curl(self, path: str, body: object) -> str:
        return (
            f"curl -i {self.url}{path} -H 'Authorization: Bearer {self.api_key}'"
            f" -H 'Idempotency-Key: {uuid4()}' -H 'Content-Type: application/json'"
            f" -d '{json.dumps(body)}'"
        )


@click.command(help=__doc__)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8000,
    show_default=True,
    help="If it is taken, a free one is used.",
)
def main(port: int) -> None:
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    os.environ["no_proxy"] = HOST  # Our calls to ourselves must not go to a proxy.

    with suppress(KeyboardInterrupt), ExitStack() as running:
        bank, receiver = provider.create_app(), merchant.create_app()
        running.callback(provider.idem.close, bank)
        running.callback(merchant.idem.close, receiver)
        app = create_app(
            PROVIDER_URL=running.enter_context(serving(bank)),
            WEBHOOK_URL=running.enter_context(serving(receiver)) + "/webhooks",
            IDEMPOTENCY_RESUME_SECONDS=2,  # The default of five minutes is too slow for a demo.
        )
        app.secret_key = app.secret_key or persistent_secret_key(Path(app.instance_path))
        running.callback(idem.close, app)
        console_demo.mount(app)
        with app.app_context():
            create_tables(db)
            _, api_key, receiver.config["WALLET_SECRET"] = add_operator("Demo")
        client = Client(running.enter_context(serving(app, port)), api_key)

        created = client.send("/operator/players", {"name": "Demo player"}, str(uuid4()))
        created.raise_for_status()
        player = f"/operator/players/{created.json()['id']}"
        key = show_retries(client, player)
        show_concurrent_duplicate(client, player, bank)
        payout_id = show_abandoned_payout(client, player, bank)
        show_webhook(receiver, payout_id)
        show("7. The balance", client.send(player))
        show_recovery(client)
        console_demo.create_sample_cases(app, client.send)
        wait_for(lambda: console_demo.is_ready(app))
        show_next_steps(client, player, key)
        while True:
            time.sleep(3600)
    click.echo("\nStopped.")


def persistent_secret_key(folder: Path) -> str:
    """Keep one key for every run, so that a form which is open still works after a restart."""
    folder.mkdir(exist_ok=True)
    file = folder / "secret_key"
    file.touch(mode=0o600)
    if not file.read_text():
        file.write_text(secrets.token_hex())
    return file.read_text()


def show_retries(client: Client, player: str) -> str:
    """Send a deposit three times, and return its key."""
    key = str(uuid4())
    for title, amount in [
        ("1. A deposit of 5000, with a new key", 5000),
        ("2. The same key and the same request", 5000),
        ("3. The same key, but 9000", 9000),
    ]:
        show(title, client.send(f"{player}/deposits", {"amount": amount}, key))
    return key


def show_concurrent_duplicate(client: Client, player: str, bank: Flask) -> None:
    payout = (f"{player}/payouts", {"amount": 1500, "account": "demo-account"}, str(uuid4()))
    with ThreadPoolExecutor() as pool, stalled(bank) as bank_was_called:
        first = pool.submit(client.send, *payout)
        if not bank_was_called.wait(TIMEOUT_SECONDS):
            raise click.ClickException(f"No payout reached the bank in {TIMEOUT_SECONDS} seconds.")
        duplicate = client.send(*payout)
    show("4. A concurrent duplicate: a payout of 1500, sent again while it runs", duplicate)
    show("   The first copy's answer", first.result())


def show_abandoned_payout(client: Client, player: str, bank: Flask) -> str:
    def lose_answer(_sender: Flask, response: Response) -> None:
        response.status_code = 502

    key, payout = str(uuid4()), {"amount": 500, "account": "demo-account"}
    with request_finished.connected_to(lose_answer, bank):
        failed = client.send(f"{player}/payouts", payout, key)
    show("5. A payout of 500 loses the bank's answer, and the client never retries", failed)

    def look_up() -> requests.Response:
        return client.send(f"/operator/requests/{key}")

    show("   The client asks what became of its key", look_up())
    finished = wait_for(lambda: look_up().json()["result"])
    show("   It asks again later, still without a retry", look_up())
    return str(finished["id"])


def show_webhook(receiver: Flask, payout_id: str) -> None:
    events = wait_for(
        lambda: [event for event in merchant.events(receiver) if event["data"]["id"] == payout_id]
    )
    click.secho("\n6. The merchant has its signed webhook, by way of the outbox", bold=True)
    for event in events:
        click.echo(f"   {json.dumps(event)}")


def show_recovery(client: Client) -> None:
    player_id = client.send("/operator/players", {"name": "Loyal player"}, str(uuid4())).json()[
        "id"
    ]
    path, key = f"/operator/players/{player_id}/cashback", str(uuid4())
    show("8. A cashback of 50 to another player fails after its commit", client.send(path, {}, key))
    show("   A retry, for which `recover=` looks in the ledger", client.send(path, {}, key))


def wait_for(find: Callable[[], Any]) -> Any:
    """Poll `find` until it returns something true, and return that."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (found := find()):
        if time.monotonic() > deadline:
            raise click.ClickException(
                f"Gave up after waiting {TIMEOUT_SECONDS} seconds for a task. The cause is not"
                " known. Check that IDEMPOTENCY_POLL_SECONDS is not 0."
            )
        time.sleep(0.2)
    return found


@contextmanager
def stalled(app: Flask) -> Iterator[Event]:
    """Hold the app's next request until the block ends. Yield an event that marks its arrival."""
    arrived, released = Event(), Event()

    def stall(_sender: Flask) -> None:
        if not arrived.is_set():
            arrived.set()
            released.wait()

    with request_started.connected_to(stall, app):
        try:
            yield arrived
        finally:
            released.set()


def show(title: str, response: requests.Response) -> None:
    """Print a response. The title says only what was sent, and leaves the outcome to the answer."""
    status = click.style(f"{response.status_code}", fg="green" if response.ok else "yellow")
    headers = [
        f"{name}: {response.headers[name]}"
        for name in ("Idempotent-Replayed", "Retry-After")
        if name in response.headers
    ]
    body = response.json()
    if not response.ok:
        body = {name: body[name] for name in ("code", "detail")}
    click.secho(f"\n{title}", bold=True)
    if key := response.request.headers["Idempotency-Key"]:
        click.echo(f"   Key: {key!s}")
    click.echo("   " + "  ".join([status, *headers]))
    click.echo(f"   {json.dumps(body)}")


def show_next_steps(client: Client, player: str, key: str) -> None:
    click.secho("\nRun this twice, and compare the answers:\n", bold=True)
    click.echo(client.curl(f"{player}/deposits", {"amount": 100}))
    click.echo(f"\nPlayground: {client.url}/#{client.api_key}")
    click.echo(f"Checkout:   {client.url}/shop/")
    click.echo(f"Console:    {client.url}/idempotency/")
    click.echo(f"OpenAPI:    {client.url}/openapi.json")
    click.secho("\nSearch the console for this caller, and this or any key above:\n", bold=True)
    click.echo(f"Caller:     {client.send('/operator/caller').json()['caller']}")
    click.echo(f"Key:        {key}")
    click.echo("\nServing until you press Ctrl-C.")
