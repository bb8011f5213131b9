"""A private PostgreSQL server: its own data directory, and a free port on loopback."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psycopg

USER = "archivist"
PASSWORD = "correct/horse@battery staple"
START_TIMEOUT_SECONDS = 120


def find_binary_directory():
    """Return the directory of PostgreSQL's server programs, or None."""
    candidates = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), reverse=True)
    initdb = candidates[0] if candidates else shutil.which("initdb")
    directory = initdb and Path(initdb).resolve().parent
    return directory if directory and (directory / "postgres").exists() else None


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class PostgresServer:
    """`USER` is an ordinary role that owns its databases. `parameters` are server settings."""

    def __init__(self, **parameters):
        self.binary_directory = find_binary_directory()
        self.directory = Path(tempfile.mkdtemp(prefix="ctxladder-postgres-"))
        self.data_directory = self.directory / "data"
        self.port = find_free_port()
        self._parameters = {
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": self.directory,
            "port": self.port,
            **parameters,
        }
        self._database_numbers = itertools.count(1)
        self._released_names = []
        self._process_options = {"cwd": self.directory, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            shutil.chown(self.directory, "nobody")
            self._process_options["user"] = "nobody"
        options = "-U admin -E UTF8 --auth-local=trust --auth-host=scram-sha-256 --no-sync"
        command = [self.binary_directory / "initdb", *options.split(), self.data_directory]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **self._process_options)
        self.start()
        self.run_sql(f"CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'")

    def start(self):
        options = [f"--{name}={value}" for name, value in self._parameters.items()]
        command = [self.binary_directory / "postgres", "-D", self.data_directory, *options]
        log_path, deadline = self.directory / "log", time.monotonic() + START_TIMEOUT_SECONDS
        with log_path.open("ab") as log:
            self.process = subprocess.Popen(
                command, stdout=log, stderr=log, **self._process_options
            )
        while True:
            try:
                return self.run_sql("SELECT 1")
            except psycopg.OperationalError:
                is_starting = self.process.poll() is None and time.monotonic() < deadline
                assert is_starting, log_path.read_text()
                time.sleep(0.02)

    def stop(self, is_crash=False):
        """With `is_crash` it writes no checkpoint, so the next start replays its log."""
        self.process.send_signal(signal.SIGQUIT if is_crash else signal.SIGINT)
        self.process.wait()

    def close(self):
        self.stop(is_crash=True)
        shutil.rmtree(self.directory)

    def connect(self, url="/postgres"):
        """Return a superuser's connection to the database of `url`."""
        return psycopg.connect(
            host=str(self.directory),
            port=self.port,
            user="admin",
            dbname=url.rpartition("/")[2],
            options="-c search_path=ctxladder",
            autocommit=True,
        )

    def run_sql(self, sql, url="/postgres"):
        with self.connect(url) as connection:
            cursor = connection.execute(sql)
            return cursor.fetchall() if cursor.description else []

    def create_database(self, options=""):
        """Return the URL of an empty database. Without `options` it may be a recycled one."""
        name = f"archive_{next(self._database_numbers)}"
        if self._released_names and not options:
            self._recycle_database(self._released_names.pop(), name)
        else:
            self.run_sql(f"CREATE DATABASE {name} OWNER {USER} {options}")
        return f"postgresql://{USER}:{quote(PASSWORD, safe='')}@127.0.0.1:{self.port}/{name}"

    def release_database(self, url):
        """Allow the database of `url` to be recycled, which is much cheaper than creating one."""
        self._released_names.append(url.rpartition("/")[2])

    def _recycle_database(self, old_name, name):
        """With a new name, no thread that outlived its test can reconnect to it."""
        with self.connect() as connection:
            connection.execute(f"ALTER DATABASE {old_name} ALLOW_CONNECTIONS false")
            while True:
                connection.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s",
                    [old_name],
                )
                with suppress(psycopg.errors.ObjectInUse):
                    connection.execute(f"ALTER DATABASE {old_name} RENAME TO {name}")
                    break
            connection.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        self.run_sql("DROP SCHEMA IF EXISTS ctxladder CASCADE", f"/{name}")

    def dump_bytes(self, url):
        """Return the concatenated values of all live rows."""
        tables = self.run_sql("SELECT tablename FROM pg_tables WHERE schemaname = 'ctxladder'", url)
        with self.connect(url) as connection:
            rows = [row for (name,) in tables for row in connection.execute(f"TABLE {name}")]
        values = (value for row in rows for value in row)
        return b"\n".join(v if isinstance(v, bytes) else str(v).encode() for v in values)
