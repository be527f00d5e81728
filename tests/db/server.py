"""A throw-away PostgreSQL server on loopback."""

import glob
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.ports import free_port

PASSWORD = "hunter2-of-the-tests"


def programs():
    found = [shutil.which("initdb"), *sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))[::-1]]
    return next((Path(path).resolve().parent for path in found if path), None)


class Server:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="flownb-postgres-"))
        self.port = free_port()
        self.url = f"postgresql://flownb:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if getattr(os, "geteuid", lambda: 1)() == 0 else None
        (self.folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self.folder, self._user)
        self.run(
            *("initdb", "-D", "data", "-U", "flownb", "--pwfile=password", "-A", "scram-sha-256"),
            *("-E", "UTF8", "--no-locale", "--no-sync"),
        )
        with (self.folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write(
                f"listen_addresses = '127.0.0.1'\nport = {self.port}\n"
                "unix_socket_directories = ''\n"
            )

    def run(self, program, *arguments):
        command = [programs() / program, *arguments]
        done = subprocess.run(command, cwd=self.folder, user=self._user, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    def start(self):
        self.run("pg_ctl", "start", "-w", "-D", "data", "-l", "log")

    def stop(self, mode="immediate"):
        self.run("pg_ctl", "stop", "-w", "-D", "data", "-m", mode)

    def sql(self, statement, values=None):
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement, values)
            return cursor.fetchall() if cursor.description else None

    def empty(self):
        for (schema,) in self.sql("select nspname from pg_namespace where nspname ~ '^flownb'"):
            self.sql(f"drop schema {schema} cascade")

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.folder)


@contextmanager
def pooler(server):
    """PgBouncer in transaction mode, with so few sessions that clients must share them."""
    program, port = shutil.which("pgbouncer", path=f"{os.defpath}:/usr/sbin"), free_port()
    if program is None:
        pytest.skip("PgBouncer is not installed")
    (server.folder / "users").write_text(f'"flownb" "{PASSWORD}"')
    (server.folder / "pooler.ini").write_text(
        f"[databases]\npostgres = host=127.0.0.1 port={server.port}\n"
        f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
        "auth_type = scram-sha-256\nauth_file = users\npool_mode = transaction\n"
        "default_pool_size = 2\nserver_round_robin = 1\nlog_connections = 0\n"
    )
    options = {"cwd": server.folder, "user": server._user, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([program, "pooler.ini"], **options) as process:
        try:
            assert any("process up" in line for line in process.stderr)
            yield server.url.replace(f":{server.port}/", f":{port}/")
        finally:
            process.kill()


@pytest.fixture(scope="session")
def postgres_server():
    if programs() is None:
        give_up = pytest.fail if os.environ.get("CI") else pytest.skip
        give_up("PostgreSQL's server programs are not on PATH or in /usr/lib/postgresql/*/bin")
    pytest.importorskip("psycopg", reason="needs flownb[postgres]")
    with Server() as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    yield postgres_server
    postgres_server.empty()
