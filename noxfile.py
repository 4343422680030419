"""`nox` runs every check. `nox -s tests -- -k signal` and `nox -s bench -- --help` pass arguments on."""

import os
import shutil

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")
WITH_EXTRAS = f".[{','.join(PROJECT['project']['optional-dependencies'])}]"
TOOLS = nox.project.dependency_groups(PROJECT, "dev")
# More processes than cores, since many tests wait for a lease or a server.
PYTEST = ("pytest", "-n", "4", "--dist", "worksteal")
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
INTERPRETER_TESTS = [
    *(
        f"tests/contract/test_{name}.py"
        for name in ("annotations", "callables", "handlers", "models", "runtime", "values")
    ),
    *(f"tests/agents/test_{name}.py" for name in ("once_and_waits", "replay", "streams")),
    *(f"tests/functions/test_{name}.py" for name in ("combinations", "dispatching", "generated_replays", "steering")),
]
"""Those that lean on how Python treats annotations, coroutines and cancellation."""


@nox.session(default=False)
def dev(session: nox.Session) -> None:
    """Install the package, its extras and the tools into the one environment that the checks share."""
    session.install("-e", WITH_EXTRAS, *TOOLS)


def run_in_dev(session: nox.Session, program: str, *arguments: str) -> None:
    programs = session.cache_dir.resolve().parent / "dev" / ("Scripts" if os.name == "nt" else "bin")
    found = shutil.which(program, path=programs) or session.error(f"{program} is not in {programs}.")
    session.run(found, *arguments, env={"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"})


@nox.session(python=False, requires=["dev"])
def lint(session: nox.Session) -> None:
    """Check style and formatting."""
    run_in_dev(session, "ruff", "check")
    run_in_dev(session, "ruff", "format", "--check")


@nox.session(python=False, requires=["dev"])
def types(session: nox.Session) -> None:
    """Check the source with mypy --strict."""
    run_in_dev(session, "mypy")


@nox.session(python=False, requires=["dev"])
def imports(session: nox.Session) -> None:
    """Check that imports point one way."""
    run_in_dev(session, "lint-imports")


@nox.session(python=False, requires=["dev"])
def tests(session: nox.Session) -> None:
    """Run the tests on SQLite and PostgreSQL."""
    run_in_dev(session, *PYTEST, *session.posargs)


@nox.session(python=False, requires=["dev"])
def docs(session: nox.Session) -> None:
    """Build the manual into site/. A broken link is an error."""
    run_in_dev(session, "mkdocs", "build", "--strict", "--quiet")


@nox.session(default=False, python=PYTHONS[-1])
def newest(session: nox.Session) -> None:
    """Run the tests that depend on the interpreter on the newest Python, on SQLite."""
    session.install("-e", WITH_EXTRAS, *TOOLS)
    in_process = [f"tests/functions/test_{name}.py" for name in ("bodies", "changed_code", "tasks")]
    session.run(*PYTEST, "--stores", "sqlite", *(session.posargs or [*in_process, *INTERPRETER_TESTS]))
    # A workflow function's loop is run from inside the program's, so that one's kind matters.
    for loop in () if session.posargs else ("uvloop", "eager"):
        session.run(*PYTEST, "--stores", "sqlite", "--loop", loop, "--asyncio-debug", *in_process)


@nox.session(default=False, python=PYTHONS, reuse_venv=False, venv_backend="uv")
@nox.parametrize("resolution", ["highest", "lowest-direct"])
def installed(session: nox.Session, resolution: str) -> None:
    """Run the tests against a built wheel, with the newest and the oldest dependencies that it allows."""
    session.install(f"--resolution={resolution}", WITH_EXTRAS, *TOOLS)
    session.run(*PYTEST, *session.posargs)


@nox.session(default=False)
def bench(session: nox.Session) -> None:
    """Measure beside DBOS, LangGraph, Huey and PgQueuer."""
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, "bench"))
    session.run("python", "-m", "benchmarks", *session.posargs)
