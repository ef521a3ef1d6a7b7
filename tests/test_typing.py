"""mypy checks the arguments and results of tasks, steps and domain keys."""

import subprocess
import sys

import pytest

from tests.support.servers import PROJECT

TYPED = """
from decimal import Decimal
from typing import assert_type

from flask_idem import Idempotency, attempt


def declare(idem: Idempotency) -> None:
    @idem.task
    def price(units: int) -> Decimal:
        return assert_type(attempt.step("price", lambda: Decimal(units)), Decimal)

    @idem.task(retries=1, on_give_up=price)
    async def fetch(units: int) -> str:
        return "text"

    assert_type(price(1), Decimal)
    assert_type(fetch(1), str)
    assert_type(price.using(key=1)(1), Decimal | None)
    assert_type(idem.once("bonus", 1, lambda: Decimal(1)).value, Decimal)
    price("1")  # type: ignore[arg-type]
    price.defer()  # type: ignore[call-arg]
    fetch.using(key=1).defer("1")  # type: ignore[arg-type]
    price.using(delay=1)  # type: ignore[arg-type]
"""


def test_mypy_checks_arguments_and_results(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "typed.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", tmp_path / "typed.py"]
    checked = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=300)
    assert checked.returncode == 0, checked.stdout
