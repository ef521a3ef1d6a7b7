"""Random views and real kills, checked against the two rules in docs/guarantees.md.

A failure names its seed, view and kill. To replay it, run the same test with that FUZZ_SEED, or
add the view to the test's examples. `-m thorough` runs many more views.
"""

import pytest

pytest.register_assert_rewrite("tests.fuzz.retries")
