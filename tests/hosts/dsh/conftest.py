import pytest
from anyio.from_thread import start_blocking_portal

from tests.support.dsh.bundle import FakeBundle


@pytest.fixture
def portal():
    with start_blocking_portal() as blocking_portal:
        yield blocking_portal
        blocking_portal.call(blocking_portal.stop, True)


@pytest.fixture
def bundle(portal, tmp_path):
    return FakeBundle(portal, tmp_path / "archive")
