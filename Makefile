PYTHON ?= python3
SETUP = setup.cfg pyproject.toml

.PHONY: demo test test-lowest lint bench soak

demo: .venv/.example
	.venv/bin/python -m example_app

test: .venv/.test
	.venv/bin/pytest --numprocesses=auto --maxprocesses=8 $(ARGS)

# The lowest version of everything that setup.cfg declares, SQLAlchemy 2.0 among them.
test-lowest: .venv/.test
	.venv/bin/uv venv --quiet --clear --python .venv/bin/python .venv-lowest
	.venv/bin/uv pip install --quiet --python .venv-lowest --resolution lowest-direct -e ".[test]"
	.venv-lowest/bin/pytest --numprocesses=auto --maxprocesses=8 tests/library tests/formats $(ARGS)

lint: .venv/.test .venv/.lint
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports --no-logo

bench: .venv/.bench
	.venv/bin/python -m benchmarks $(ARGS)

soak: .venv/.test
	.venv/bin/python -m tests.soak $(ARGS)

.venv/bin/pip:
	$(PYTHON) -m venv .venv

# A stamp for each extra that has been installed.
.venv/.%: $(SETUP) | .venv/bin/pip
	.venv/bin/pip install --quiet --disable-pip-version-check -e ".[$*]"
	touch $@
