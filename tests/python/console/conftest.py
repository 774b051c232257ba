import pytest


@pytest.fixture
def session(org):
    return org.open()


@pytest.fixture
def page(org):
    return org.page("approver")
