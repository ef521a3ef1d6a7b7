import json
import os
import re
import subprocess
import sys
from codecs import BOM_UTF8
from uuid import UUID, uuid4

import pytest
from sqlalchemy import text, update

from example_app.extensions import db
from example_app.ledger import MAX_BALANCE, Player
from flask_idem.testing import run_tasks
from tests.example.callers import at_once
from tests.example.marks import on_each_database, sqlite_only
from tests.support.servers import PROJECT

pytestmark = on_each_database


@pytest.fixture
def deposit(player):
    def line(message_id, amount, **changes):
        message = {"id": message_id, "playerId": player.id, "amount": amount}
        return json.dumps(message | changes).encode()

    return line


@pytest.fixture
def file(tmp_path):
    return tmp_path / "deposits.jsonl"


@pytest.fixture
def consume(app, file):
    """A function that consumes these lines, or with none the same file again."""

    def consume(*lines):
        if lines:
            file.write_bytes(b"\n".join(lines))
        db.session.remove()
        return app.test_cli_runner().invoke(args=["consume", str(file)], catch_exceptions=False)

    return consume


def run_command(file, app="example_app"):
    command = [sys.executable, "-m", "flask", "--app", app, "consume", file]
    return subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=120)


def failures(result):
    found = re.findall(r"^Line (\d+) failed\. (.*)", result.stderr, re.M)
    return {int(number): reason for number, reason in found}


def test_each_message_takes_effect_once_in_one_run_or_two(app, player, deposit, consume):
    first = consume(deposit("a", 1), deposit("b", 2), deposit("a", 1), deposit("c", 1))
    again = consume()

    assert (first.exit_code, again.exit_code, again.output) == (0, 0, first.output)
    assert "Line 3: a is ledger entry 2." in first.output
    assert (run_tasks(app), player.amounts) == (0, [1000, 1, 2, 1])


@sqlite_only
def test_a_bom_crlf_blank_lines_and_another_spelling_change_nothing(player, deposit, consume):
    respelt = f'{{ "amount":1, "playerId":"{player.id.upper()}", "id":"a" }}'.encode()
    lines = BOM_UTF8 + deposit("a", 1), b"", b" \t", respelt, deposit("b", 2), b""
    result = consume(*(line + b"\r" for line in lines))

    assert (result.exit_code, re.findall(r"Line (\d)", result.output)) == (0, ["1", "4", "5"])
    assert (consume(BOM_UTF8).exit_code, consume(b"").exit_code) == (0, 0)
    assert player.amounts == [1000, 1, 2]


def test_a_bad_line_is_named_and_stops_no_other(operator, player, deposit, consume):
    bad = [
        (deposit("a", 9), "Its id is known"),
        (deposit("a", 1, playerId=operator.add_player().id), "Its id is known"),
        (deposit("b", 2)[:-5], "not JSON"),
        (b'{"id": "caf\xe9"}', "not JSON in UTF-8"),
        (b"[" * 100_000, "not JSON"),
        (b"null", "not a deposit"),
        (deposit("", 2), '"id"'),
        (deposit("b", 2.5), '"amount"'),
        (deposit("b", -2), '"amount"'),
        (deposit("b", 2, playerId=7), '"playerId"'),
        (deposit("b", 2, currency="EUR"), '"currency"'),
        (deposit("b", 2, playerId=str(uuid4())), "no player"),
    ]
    result = consume(deposit("a", 1), *(line for line, _ in bad), deposit("c", 3))

    assert (result.exit_code, len(failures(result))) == (1, len(bad))
    for number, (_, reason) in enumerate(bad, 2):
        assert reason in failures(result)[number]
    assert consume(deposit("b", 2)).exit_code == 0
    assert player.amounts == [1000, 1, 3, 2]


def test_a_refused_deposit_can_be_consumed_later(app, player, deposit, consume):
    db.session.execute(update(Player).filter_by(id=UUID(player.id)).values(balance=MAX_BALANCE))
    db.session.commit()
    assert "cannot exceed" in failures(consume(deposit("a", 1)))[1]

    player.post("withdrawals", 1)
    assert (run_tasks(app), consume().exit_code, player.amounts) == (0, 0, [1000, -1, 1])


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_run_that_is_killed_is_finished_by_the_next(app, player, deposit, consume, file, when):
    file.write_bytes(b"\n".join([deposit("a", 1), deposit("b", 2), deposit("c", 3)]))
    killed = run_command(file, f"tests.example.doomed_consumer:create_app({when!r}, 'b')")
    assert killed.returncode == -9, killed.stderr
    assert player.amounts == ([1000, 1] if when == "before" else [1000, 1, 2])

    if when == "before":
        ((number, reason),) = failures(consume()).items()
        assert (number, "again later" in reason, player.amounts) == (2, True, [1000, 1, 3])
        db.session.execute(text("UPDATE idempotency_reservations SET expires_at = 0"))
        db.session.commit()
    assert consume().exit_code == 0
    run_tasks(app)
    assert sorted(player.amounts) == [1, 2, 3, 1000]


def test_two_runs_at_once_book_each_message_once(player, deposit, file):
    file.write_bytes(b"\n".join(deposit(f"m{n}", n) for n in range(1, 31)))
    for result in at_once([lambda: run_command(file)] * 2):
        assert "Traceback" not in result.stderr
        assert all("Another run has it" in reason for reason in failures(result).values())
    assert sorted(player.amounts) == [*range(1, 31), 1000]


@sqlite_only
def test_the_manuals_example(player):
    section = (PROJECT / "docs/example.md").read_text().split("## Consuming messages\n")[1]
    script, shown = re.findall(r"^```\w*\n(.*?)^```", section, re.M | re.S)[:2]
    script = script.replace("flask ", f"{sys.executable} -m flask ")
    environment = os.environ | {"PLAYER": player.id}
    output = subprocess.check_output(script, shell=True, cwd=PROJECT, env=environment, text=True)
    assert (output, player.amounts) == (shown, [1000, 500, 250])
