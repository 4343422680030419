"""Python scripts as real child processes that an async test can read, signal and kill."""

import asyncio
import contextlib
import os
import signal
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path

TIMEOUT = 30
LONGEST_LINE = 2**24
TESTS = Path(__file__).parent.parent


class Child:
    """A running script. `lines` holds the lines of its standard output that were read so far."""

    def __init__(self, process: asyncio.subprocess.Process, stderr: Path) -> None:
        self._process = process
        self._stderr = stderr
        self.pid = process.pid
        self.lines: list[str] = []

    @property
    def returncode(self) -> int | None:
        return self._process.returncode

    @property
    def stderr(self) -> str:
        return self._stderr.read_text(errors="replace")

    async def readline(self, timeout: float = TIMEOUT) -> str:
        """The next line, without its ending. Fails the test if the child ends or stays silent."""
        return await self.expect("", timeout)

    async def expect(self, prefix: str, timeout: float = TIMEOUT) -> str:
        """Read on to the next line that starts with `prefix`, and return it."""
        async with self._within(timeout, f"print {prefix or 'a line'!r}"):
            while (line := await self._next_line()) is not None:
                if line.startswith(prefix):
                    return line
        raise AssertionError(self._report(f"ended before it printed {prefix or 'a line'!r}"))

    async def send(self, line: str = "") -> None:
        """Write a line to the child's standard input."""
        self._process.stdin.write(f"{line}\n".encode())
        await self._process.stdin.drain()

    async def wait(self, timeout: float = TIMEOUT) -> int:
        """Read the rest of the output into `lines`, and return the exit code."""
        async with self._within(timeout, "end"):
            while await self._next_line() is not None:
                pass
            return await self._process.wait()

    async def finish(self, timeout: float = TIMEOUT) -> list[str]:
        """Wait for a successful exit, and return every line the child printed."""
        code = await self.wait(timeout)
        assert code == 0, self._report(f"exited with {code}")
        return self.lines

    async def kill(self) -> None:
        """`kill -9` the child and whatever it started. It is dead on return, and `lines` is complete."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.stdin.close()
        await self.wait()

    def send_signal(self, number: int) -> None:
        """Signal the child alone, not the processes it started."""
        os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def pause(self) -> None:
        self.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self.send_signal(signal.SIGCONT)

    async def _next_line(self) -> str | None:
        raw = await self._process.stdout.readline()
        if not raw:
            return None
        self.lines.append(raw.decode(errors="replace").rstrip("\r\n"))
        return self.lines[-1]

    @contextlib.asynccontextmanager
    async def _within(self, timeout: float, action: str):
        try:
            async with asyncio.timeout(timeout):
                yield
        except TimeoutError:
            raise TimeoutError(self._report(f"did not {action} within {timeout} s")) from None

    def _report(self, problem: str) -> str:
        return f"The child {problem}.\nLast lines: {self.lines[-20:]}\nStandard error:\n{self.stderr[-4000:]}"


class Spawner:
    """Starts children in one folder, and kills those that are left when it is closed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._children: list[Child] = []
        self._started = 0

    async def __call__(self, script: str | Path, *arguments: object, env: Mapping[str, str] | None = None) -> Child:
        """Run a file (a `Path`) or source text (a `str`), unbuffered. It can import from `support`."""
        self._started += 1
        stem = self._folder / f"child_{self._started}"
        if isinstance(script, str):
            source, script = script, stem.with_suffix(".py")
            script.write_text(textwrap.dedent(source), encoding="utf-8")
        path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
        with stem.with_suffix(".stderr").open("wb") as stderr:
            process = await asyncio.create_subprocess_exec(
                sys.executable,
                script.resolve(),
                *map(str, arguments),
                cwd=self._folder,
                env={**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", **(env or {})},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=stderr,
                limit=LONGEST_LINE,
                start_new_session=True,
            )
        self._children.append(Child(process, stem.with_suffix(".stderr")))
        return self._children[-1]

    async def close(self) -> None:
        await asyncio.gather(*(child.kill() for child in self._children))
        for child in self._children:
            if child.stderr:
                # pytest shows this only beside a failure.
                print(f"Standard error of child {child.pid}:\n{child.stderr}", file=sys.stderr)
