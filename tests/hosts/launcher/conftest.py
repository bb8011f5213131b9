from contextlib import ExitStack

import pytest

from tests.support.agents.drivers import DRIVERS, INSTALL_DIRECTORY
from tests.support.agents.model import ScriptedModel
from tests.support.agents.namespace import NamespaceError, open_namespace


@pytest.fixture
def create_driver(tmp_path):
    """A factory for a real client's driver. It skips the test if the client cannot run offline."""

    def create(name):
        if not DRIVERS[name].find_executable():
            pytest.skip(f"{name} is not installed in {INSTALL_DIRECTORY}; see docs/run.md")
        try:
            prefix, listener = stack.enter_context(open_namespace())
        except NamespaceError as error:
            pytest.skip(f"cannot create a network namespace: {error}")
        model = ScriptedModel(listener)
        stack.callback(model.shutdown)
        return DRIVERS[name](tmp_path, prefix, model)

    with ExitStack() as stack:
        yield create
