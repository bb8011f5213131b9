import os

import pytest

from ctxladder import Ladder

# Hundreds of subprocesses import the package, and each would otherwise compile it again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@pytest.fixture(autouse=True)
def _isolate_environment(monkeypatch, tmp_path):
    """Clear the `CTXLADDER_*` variables, and put the archive in a temporary directory."""
    for name in list(os.environ):
        if name.startswith("CTXLADDER_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("CTXLADDER_ARCHIVE_DIRECTORY", str(tmp_path / "archive"))


@pytest.fixture
def ladder():
    """A factory for ladders that share one archive. A second ladder simulates a restart."""
    ladders = []

    def create_ladder(**settings):
        ladders.append(Ladder(**{"window": 8000, **settings}))
        return ladders[-1]

    yield create_ladder
    for instance in ladders:
        instance.close()


@pytest.fixture(scope="session")
def postgres_server():
    """A private server. Without PostgreSQL the test is skipped, unless REQUIRE_POSTGRES is set."""
    from tests.support.postgres import PostgresServer, find_binary_directory

    if not find_binary_directory():
        assert not os.environ.get("REQUIRE_POSTGRES"), "PostgreSQL's initdb was not found"
        pytest.skip("PostgreSQL is not installed")
    server = PostgresServer(fsync="off", shared_buffers="16MB", autovacuum="off")
    yield server
    server.close()


@pytest.fixture
def postgres_url(postgres_server, monkeypatch, _isolate_environment):
    """The URL of a new database, which `ladder`, `proxy` and the commands then use."""
    url = postgres_server.create_database()
    monkeypatch.setenv("CTXLADDER_ARCHIVE_URL", url)
    yield url
    postgres_server.release_database(url)


@pytest.fixture(params=["sqlite", "postgres"])
def archive_url(request):
    """Run the test on each back end. The value is the `archive_url` setting."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else ""


@pytest.fixture
def home(tmp_path):
    """A home directory for the real dsh, with the same archive as `ladder`."""
    from tests.support.dsh.home import Home

    dsh_home = Home(tmp_path)
    yield dsh_home
    dsh_home.model.close()


@pytest.fixture
def provider():
    """A mock upstream API on loopback."""
    from tests.support.upstream import Upstream

    with Upstream() as upstream:
        yield upstream
        upstream.shutdown()


@pytest.fixture
def proxy(provider):
    """A factory for proxies that share one archive. A second proxy simulates a restart."""
    from tests.support.proxy import RunningProxy

    proxies = []

    def start_proxy(url=provider.url, **options):
        proxies.append(RunningProxy(url, **options))
        return proxies[-1]

    yield start_proxy
    for running_proxy in proxies:
        running_proxy.stop(wait=False)
