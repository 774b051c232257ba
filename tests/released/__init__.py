"""What each release wrote and answered, and the checks that the present daemon still agrees with it."""

import pytest

# So that a failure shows what differs.
pytest.register_assert_rewrite("released.checks", "released.observe")
