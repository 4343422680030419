"""The command, run in this process."""

import asyncio
import json

import pytest
from click.testing import CliRunner

from queuety_async.cli import main


class Command:
    def __init__(self, database):
        self._database = database

    async def __call__(self, *arguments, code=0, input=None):
        """Run `queuety ARGUMENTS`, and check that it exits with `code` and no traceback."""
        options = {"env": {"QUEUETY_DATABASE": self._database}, "input": input, "catch_exceptions": False}
        # `color`, or the runner would itself strip the escapes that the tests look for.
        result = await asyncio.to_thread(CliRunner().invoke, main, [*map(str, arguments)], color=True, **options)
        assert result.exit_code == code, result.output
        return result

    async def json(self, *arguments, **options):
        return json.loads((await self(*arguments, "--json", **options)).stdout)


@pytest.fixture
def queuety(database):
    return Command(database)
