"""The store has one set of queries for both databases."""

import os
import subprocess

import pytest

from harness import REPOSITORY


# Cargo may have to build them first.
@pytest.mark.timeout(3600)
def test_the_stores_own_tests_pass_on_postgresql(postgres):
    built = os.environ.get("SANDBOXD_UNIT_TESTS")
    variables = {"SANDBOXD_TEST_DATABASE": postgres.url("postgres"), "PGPASSWORD": postgres.password}
    command = [*([built] if built else ["cargo", "test", "--lib"]), "store::"]
    subprocess.run(command, cwd=REPOSITORY, env=os.environ | variables, check=True)
    made = postgres.sql("SELECT COUNT(*) FROM pg_database WHERE datname ~ '^t[0-9a-f]{32}$'")
    assert int(made) > 0, "none of them used PostgreSQL"
