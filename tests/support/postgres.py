"""A throwaway PostgreSQL cluster, and a PgBouncer in front of it, run from the system's programs."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
USER = "postgres"
START_TIMEOUT = 60


class ProgramMissing(Exception):
    """A server program is not installed. The message says how to get it."""


def _find(program: str, package: str) -> Path:
    # Debian keeps the server programs off PATH, in one folder for each major version.
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda p: -float(p.parent.name))
    found = shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *map(str, versions), "/usr/sbin"]))
    if found is None:
        raise ProgramMissing(
            f"{program} was not found. Install it (`apt-get install {package}` or `brew install {package}`) "
            "or put its folder on PATH."
        )
    return Path(found).resolve()


def _as_server_user() -> dict[str, Any]:
    """Arguments for subprocess: both servers refuse to run as root."""
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        return {"user": USER, "group": USER, "extra_groups": []}
    return {}


def _free_port() -> int:
    """A port below the range that the OS hands to clients, so none takes it while a server is stopped."""
    first = 15_000 + os.getpid() % 1_000 * 16
    for port in range(first, 32_000):
        with socket.socket() as probe:
            try:
                probe.bind((HOST, port))
            except OSError:
                continue
        if port not in _ports_given:
            _ports_given.add(port)
            return port
    raise RuntimeError("No free loopback port.")


_ports_given: set[int] = set()


class Cluster:
    """A private cluster on loopback. `with Cluster() as cluster:` creates, starts and finally deletes it.

    The methods block. From an async test whose loop must keep running, call them with `asyncio.to_thread`.
    `durable=True` keeps PostgreSQL's own defaults, fsync included.
    """

    def __init__(self, *, durable: bool = False, parent: Path | None = None) -> None:
        self._programs = _find("pg_ctl", "postgresql").parent
        self._durable = durable
        self._numbers = itertools.count(1)
        self._bouncer: PgBouncer | None = None
        self.port = _free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="queuety-postgres-", dir=parent))
        self._data = self.folder / "data"
        self._log = self.folder / "postgres.log"

    def __enter__(self) -> Self:
        try:
            self._create()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self._bouncer is not None:
            self._bouncer.stop()
        self.stop(crash=True)
        shutil.rmtree(self.folder)

    @property
    def running(self) -> bool:
        return (self._data / "postmaster.pid").exists()

    def start(self) -> None:
        """Return once the server accepts connections. Does nothing if it is running."""
        if self.running:
            return
        self._run("pg_ctl", "start", "-w", "-D", self._data, "-l", self._log)
        deadline = time.monotonic() + START_TIMEOUT
        while self._bouncer:  # It turns clients away for a while after it has failed to reach the server.
            try:
                self._run("psql", "-Xc", "SELECT 1", self.url(pgbouncer=True))
                break
            except RuntimeError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def stop(self, *, crash: bool = False) -> None:
        """Drop every connection and stop. With `crash`, the next start has to recover from the WAL."""
        if self.running:
            self._run("pg_ctl", "stop", "-w", "-D", self._data, "-m", "immediate" if crash else "fast")

    def restart(self, *, crash: bool = False) -> None:
        self.stop(crash=crash)
        self.start()

    def configure(self, files: dict[str, bytes], settings: str) -> None:
        """Put these files in the data directory, add lines to its configuration, and restart."""
        for name, content in files.items():
            (self._data / name).write_bytes(content)
            (self._data / name).chmod(0o600)
            if _as_server_user():
                shutil.chown(self._data / name, USER, USER)
        with (self._data / "postgresql.conf").open("a") as config:
            config.write(settings + "\n")
        self.restart()

    @contextlib.contextmanager
    def full_disk(self) -> Iterator[None]:
        """No file of the server takes a write, so it panics and cannot recover until there is room. Linux only."""
        postmaster = (self._data / "postmaster.pid").read_text().split()[0]
        others = self.sql("SELECT pid FROM pg_stat_activity").split()
        subprocess.run(["prlimit", "--pid", postmaster, "--fsize=0", "--core=0"], check=True, **_as_server_user())
        for pid in others:
            # It fails for a process that has just ended.
            subprocess.run(["prlimit", "--pid", pid, "--fsize=0", "--core=0"], capture_output=True, **_as_server_user())
        try:
            yield
        finally:
            with contextlib.suppress(RuntimeError):  # It has just exited by itself.
                self.stop(crash=True)
            self.start()

    def url(self, database: str = "postgres", *, pgbouncer: bool = False) -> str:
        """A plain URL that any driver accepts. The first one through PgBouncer starts it."""
        if pgbouncer and self._bouncer is None:
            self._bouncer = PgBouncer(self)
        port = self._bouncer.port if pgbouncer and self._bouncer else self.port
        return f"postgresql://{USER}@{HOST}:{port}/{database}"

    def new_database(self, *, pgbouncer: bool = False) -> str:
        """The plain URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        self.sql(f"CREATE DATABASE {name}")
        return self.url(name, pgbouncer=pgbouncer)

    def new_schema(self, *, pgbouncer: bool = False) -> str:
        """A Queuety URL naming an unused schema. It costs nothing: the runtime creates the schema."""
        return f"{self.url(pgbouncer=pgbouncer)}?schema=test_{next(self._numbers)}"

    def sql(self, statement: str, database: str = "postgres") -> str:
        """Run SQL as the superuser and return its rows as text, with `|` between columns."""
        return self._run("psql", "-XqAt", "-v", "ON_ERROR_STOP=1", "-c", statement, self.url(database))

    def dump(self, schema: str, database: str = "postgres") -> str:
        """What `pg_dump` prints for one schema."""
        return self._run("pg_dump", f"--schema={schema}", self.url(database))

    def _create(self) -> None:
        if _as_server_user():
            shutil.chown(self.folder, USER, USER)
        self._run("initdb", "-D", self._data, "-U", USER, "-A", "trust", "-E", "UTF8", "--no-locale", "-N")
        settings = [f"listen_addresses = '{HOST}'", f"port = {self.port}", "unix_socket_directories = ''"]
        if not self._durable:
            # synchronous_commit stays on, so a crash of the server alone still loses no commit.
            settings += ["fsync = off", "full_page_writes = off", "max_connections = 300"]
        with (self._data / "postgresql.conf").open("a") as config:
            config.write("\n".join(settings) + "\n")

    def _run(self, program: str, *arguments: str | Path) -> str:
        done = subprocess.run(
            [self._programs / program, *arguments],
            cwd=self.folder,
            # The developer's own PGPORT, PGOPTIONS and so on are meant for another server.
            env={name: value for name, value in os.environ.items() if not name.startswith("PG")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            **_as_server_user(),
        )
        if done.returncode:
            log = self._log.read_text(errors="replace")[-2000:] if self._log.exists() else ""
            raise RuntimeError(f"{program} failed:\n{done.stdout}{done.stderr}{log}")
        return done.stdout.strip()


class PgBouncer:
    """A started pooler in transaction mode for every database of a cluster."""

    def __init__(self, cluster: Cluster) -> None:
        program = _find("pgbouncer", "pgbouncer")
        self.port = _free_port()
        config, users, log = (cluster.folder / f"pgbouncer.{kind}" for kind in ("ini", "users", "log"))
        users.write_text(f'"{USER}" ""\n')
        config.write_text(
            f"[databases]\n* = host={HOST} port={cluster.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = trust\nauth_file = {users}\n"
            "pool_mode = transaction\nmax_client_conn = 300\nserver_login_retry = 1\n"
            # Rotating the server connections exposes code that leans on session state.
            "server_round_robin = 1\n"
        )
        with log.open("wb") as output:
            self._process = subprocess.Popen(
                [program, config], cwd=cluster.folder, stdout=output, stderr=output, **_as_server_user()
            )
        deadline = time.monotonic() + START_TIMEOUT
        while "process up" not in log.read_text():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.stop()
                raise RuntimeError(f"pgbouncer did not start:\n{log.read_text()}")
            time.sleep(0.01)

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
