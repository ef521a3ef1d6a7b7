PYTHON ?= python3
SETUP = setup.cfg pyproject.toml
# Many tests wait on servers and leases, so even two cores keep four workers busy.
PYTEST = pytest --numprocesses=4 --dist=worksteal
INSTALL_LOWEST = .venv/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct
CORE_TESTS = attempt browser_state cli domain_keys drivers encryption entrances escapes \
	fingerprint hidden_writes later_commits observability outcomes policies races recovery replay \
	secrets session setup steps sweep testing tasks resumed_tasks operations enclosed
EXTRA_TESTS = lite openapi
# Two are slow, and the last needs Flask-SQLAlchemy 3.1 to pick the bind of a Core insert.
LEFT_OUT = leaks_neither or memory_does_not_grow or another_bind_is_an_escape
# It is built from source, against a client library. With none installed, its tests are skipped.
MYSQLCLIENT := $(shell for library in libmariadb mysqlclient; do \
	pkg-config --exists $$library 2>/dev/null && echo mysqlclient && break; done)

.PHONY: demo test test-thorough test-lowest lint bench soak soak-orders

demo: .venv/.example
	.venv/bin/python -m example_app

test: .venv/.test $(MYSQLCLIENT:%=.venv/.%)
	.venv/bin/$(PYTEST) $(ARGS)

test-thorough:
	$(MAKE) test ARGS="-m thorough $(ARGS)"

# First at the floors of the library and its drivers, and then with the extras that raise them.
test-lowest: .venv/.test
	.venv/bin/uv venv --quiet --clear --python .venv/bin/python .venv-lowest
	$(INSTALL_LOWEST) -e ".[test-core$(MYSQLCLIENT:%=,%)]"
	.venv-lowest/bin/python -m tests.support.floors postgresql psycopg2 pg8000 mysql $(MYSQLCLIENT) otel
	.venv-lowest/bin/$(PYTEST) --one-database -k "not ($(LEFT_OUT))" \
		tests/formats $(CORE_TESTS:%=tests/library/test_%.py) $(ARGS)
	$(INSTALL_LOWEST) -e ".[test-extras]"
	.venv-lowest/bin/pytest --one-database $(EXTRA_TESTS:%=tests/library/test_%.py) $(ARGS)

lint: .venv/.test .venv/.lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

bench: .venv/.bench
	.venv/bin/python -m benchmarks $(ARGS)

soak: .venv/.test
	.venv/bin/python -m tests.soak $(ARGS)

soak-orders: .venv/.test
	.venv/bin/python -m tests.soak.orders $(ARGS)

.venv/bin/pip:
	$(PYTHON) -m venv .venv

# A stamp for each extra that has been installed.
.venv/.%: $(SETUP) | .venv/bin/pip
	.venv/bin/pip install --quiet --disable-pip-version-check -e ".[$*]"
	touch $@
