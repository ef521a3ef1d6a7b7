"""Without an extra, a module either works or says which extra to install."""

import subprocess
import sys


def import_without(package, module):
    """Import ``module`` in a new process, in which ``package`` cannot be imported."""
    code = f"import sys; sys.modules[{package!r}] = None; import {module}"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)


def test_otel_names_its_extra():
    error = import_without("opentelemetry", "flask_idem.otel").stderr.splitlines()[-1]
    assert error.startswith("ModuleNotFoundError: flask_idem.otel needs OpenTelemetry.")
    assert "`otel` extra" in error


def test_the_smorest_module_needs_no_extra():
    result = import_without("flask_smorest", "flask_idem.contrib.smorest")
    assert result.returncode == 0, result.stderr
