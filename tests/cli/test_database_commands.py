"""The commands that are not about one run, and what all commands share."""

import importlib.metadata
import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from typing import get_args

import click
import pytest

from queuety_async import Priority, Queuety, WorkflowStatus, handler, task
from queuety_async.cli import main, parameters
from queuety_async.client.admin.webhooks import WebhookEvent
from queuety_async.definition.models import Limits

sqlite_only = pytest.mark.stores("sqlite")


@handler(name="cli:echo")
async def echo(state):
    return {"heard": state["say"]}


@sqlite_only
async def test_mistyped_path_creates_nothing_until_migrate(queuety, tmp_path):
    for arguments in (["status"], ["workflow", "list"], ["dispatch", "x"], ["purge", "--older-than", "1d"], ["ui"]):
        assert "does not exist" in (await queuety(*arguments, code=4)).stderr
    assert not os.listdir(tmp_path)


async def test_migrate_makes_a_database_usable_and_can_be_repeated(queuety):
    assert "queuety migrate" in (await queuety("status", code=4)).stderr
    await queuety("migrate")
    await queuety("migrate")
    assert (await queuety("workflow", "list")).stdout == "No runs.\n"


@sqlite_only
async def test_db_counts_wherever_it_stands_and_beats_the_environment(queuety, tmp_path):
    db = ["--db", tmp_path / "other.db"]
    await queuety("migrate", *db)
    for arguments in ([*db, "workflow", "list"], ["workflow", *db, "list"], ["workflow", "list", *db]):
        assert (await queuety("--json", *arguments)).stdout == "[]\n"


@sqlite_only
async def test_unusable_database_is_reported_without_its_password(queuety, tmp_path):
    (tmp_path / "notes.txt").write_text("not a database " * 100)
    assert "not a usable SQLite" in (await queuety("status", "--db", tmp_path / "notes.txt", code=4)).stderr
    await queuety("status", "--db", tmp_path, code=4)
    assert "hunter2" not in (await queuety("status", "--db", "mysql://me:hunter2@/app", code=2)).stderr


@sqlite_only
async def test_ui_names_the_fix_for_a_port_in_use(q, queuety):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --host or --port" in (await queuety("ui", "--port", taken.getsockname()[1], code=1)).stderr


async def test_dispatch_prints_the_id_or_waits_for_the_state(q, queuety):
    arguments = ["dispatch", "cli:echo", "--by-name", "--payload", '{"say": 1}', "--idempotency-key", "k"]
    run = int((await queuety(*arguments, "--priority", "high", "--max-cost-units", 3)).stdout)
    info = await q.wait_for_status(run)
    assert (info.state["heard"], info.priority, info.budget["max_cost_units"]) == (1, "high", 3)
    assert await queuety.json(*arguments) == {"workflow_id": run}
    assert await queuety.json(*arguments, "--wait") == {"say": 1, "heard": 1}
    waited = await queuety("dispatch", "nobody", "--wait", "--timeout", "0.05", code=5)
    assert "is stalled. No live worker" in waited.stderr
    assert "running (stalled)" in (await queuety("workflow", "list")).stdout
    assert "must be a mapping" in (await queuety("dispatch", "nobody", "--payload", "[1]", code=2)).stderr


@sqlite_only
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_payload_file_reads_the_same_however_it_was_saved(q, queuety, tmp_path, encoding):
    path = tmp_path / "payload.json"
    path.write_bytes('{\r\n  "say": "Zoë"\r\n}\r\n'.encode(encoding))
    state = await queuety.json("dispatch", "cli:echo", "--by-name", "--payload", f"@{path}", "--wait")
    assert state["heard"] == "Zoë"


@task
async def greet(name: str) -> str:
    return name


@sqlite_only
async def test_dispatch_names_an_argument_that_a_task_does_not_take(q, queuety):
    refused = await queuety("dispatch", f"{__name__}.greet", "--payload", '{"nam": "a"}', code=2)
    assert "unexpected keyword argument 'nam'" in refused.stderr


@sqlite_only
async def test_dispatch_imports_a_builder_and_explains_a_bad_target(q, queuety, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("cli_flows.py").write_text("from queuety_async import Queuety\nnap = Queuety.workflow('nap').delay(0)\n")
    Path("cli_broken.py").write_text("\n1 / 0\n")
    assert await queuety.json("dispatch", "cli_flows:nap", "--wait") == {}
    for target, message in [
        ("cli_missing:flow", "No module named 'cli_missing'"),
        ("cli_flows:other", "no attribute 'other'"),
        ("cli_flows:Queuety", "not a workflow builder"),
        ("cli_flows.py:nap", "without .py"),
        ("cli_broken:flow", "cli_broken.py, line 2"),
    ]:
        assert message in (await queuety("dispatch", target, code=2)).stderr


async def test_status_queue_and_purge(q, queuety):
    await queuety("queue", "pause", "mail")
    await queuety("queue", "budget", "mail", 5, "--per", "1m")
    run = await q.dispatch(echo, {"say": 1}, queue="mail")
    status = await queuety.json("status")
    assert (status["workflows"]["running"], [worker["pid"] for worker in status["workers"]]) == (1, [os.getpid()])
    assert status["queues"] == await queuety.json("queue", "stats", "mail")
    assert status["queues"][0]["budget"] == {"cost_units": 5, "per": 60}
    assert re.search(r"^mail +true +1 +0", (await queuety("status")).stdout, re.MULTILINE)

    await queuety("queue", "budget", "mail", "none")
    await queuety("queue", "resume", "mail")
    await q.result(run)
    assert "needs a unit" in (await queuety("purge", "--older-than", 30, code=2)).stderr
    assert await queuety.json("purge", "--older-than", "1h") == {"deleted": 0}
    assert await queuety.json("purge", "--older-than", 0, "--status", "failed") == {"deleted": 0}
    assert (await queuety("purge", "--older-than", 0)).stdout == "Deleted 1 run.\n"


@sqlite_only
async def test_backup_can_be_inspected(q, queuety, tmp_path):
    run = await q.dispatch(Queuety.workflow("w").wait_for_approval())
    await queuety("backup", tmp_path / "copy.db")
    assert (await queuety.json("workflow", "status", run, "--db", tmp_path / "copy.db"))["name"] == "w"
    assert "already exists" in (await queuety("backup", tmp_path / "copy.db", code=2)).stderr


@sqlite_only
async def test_schedules_are_added_listed_and_removed(q, queuety):
    await queuety("schedule", "add", "daily", "report", "--cron", "30 6 * * *", "--timezone", "Europe/Berlin")
    await queuety("schedule", "add", "often", "report", "--every", "2h", "--overlap", "skip", "--catch-up", "none")
    daily, often = await queuety.json("schedule", "list")
    assert (daily["cron"], daily["timezone"]) == ("30 6 * * *", "Europe/Berlin")
    assert (often["every"], often["overlap"], often["catch_up"]) == (7200, "skip", "none")
    assert "30 6 * * *" in (await queuety("schedule", "list")).stdout
    assert "Invalid cron" in (await queuety("schedule", "add", "x", "report", "--cron", "daily", code=2)).stderr
    await queuety("schedule", "add", "x", "report", code=2)
    await queuety("schedule", "remove", "daily")
    await queuety("schedule", "remove", "daily", code=3)


@sqlite_only
async def test_machine_is_shown_and_sent_events(q, queuety):
    door = await q.dispatch(Queuety.machine("door").state("shut").on("open", "ajar").state("ajar", "completed"))
    assert re.search(r"^Events: +open$", (await queuety("machine", "status", door)).stdout, re.MULTILINE)
    assert "accepts 'open'" in (await queuety("machine", "event", door, "kick", code=1)).stderr
    info = await queuety.json("machine", "event", door, "open", "--payload", '{"by": "Ann"}')
    assert (info["current_state"], info["state"]) == ("ajar", {"by": "Ann"})
    await queuety("machine", "status", door + 1, code=3)


@sqlite_only
async def test_webhook_secret_is_printed_only_by_add_and_rotate(queuety):
    await queuety("migrate")  # No worker, so nothing is ever posted.
    secret = (await queuety("webhook", "add", "ops", "https://hooks.invalid/", "--event", "failed")).stdout.strip()
    listed = await queuety.json("webhook", "list")
    assert secret.startswith("whsec_")
    assert listed[0]["events"] == ["failed"]
    assert secret not in json.dumps(listed) + (await queuety("webhook", "list")).stdout
    rotated = (await queuety("webhook", "rotate", "ops", "--overlap", "1h")).stdout.strip()
    assert secret != rotated == (await queuety("webhook", "add", "ops", "https://hooks.invalid/")).stdout.strip()
    await queuety("webhook", "enable", "ops")
    for verb in ("rotate", "enable"):
        await queuety("webhook", verb, "other", code=3)
    await queuety("webhook", "remove", "ops")
    await queuety("webhook", "remove", "ops", code=3)


@sqlite_only
async def test_version_is_the_packages(queuety):
    assert importlib.metadata.version("queuety-async") in (await queuety("--version")).stdout


def test_help_imports_neither_the_engine_nor_asyncio():
    command = [sys.executable, "-X", "importtime", "-m", "queuety_async.cli", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.stdout.startswith("Usage: queuety ")
    assert "click" in imported
    assert not imported & {"asyncio", "pydantic", "multiprocessing", "queuety_async.public"}


def test_choices_are_the_engines():
    assert (*Limits.model_fields,) == parameters.LIMITS
    assert {*WorkflowStatus} == {*parameters.STATUSES}
    assert {*Priority} == {*parameters.PRIORITIES}
    assert get_args(WebhookEvent) == parameters.WEBHOOK_EVENTS


def test_reference_has_every_command_and_option():
    page = (Path(__file__).parents[2] / "docs/reference/cli.md").read_text(encoding="utf-8")

    def check(command, path):
        for option in command.params:
            assert isinstance(option, click.Argument) or max(option.opts, key=len) in page
        for name, each in getattr(command, "commands", {}).items():
            assert f"`{path}{name}" in page
            check(each, f"{path}{name} ")

    check(main, "")


@sqlite_only
async def test_schedule_is_paused_triggered_and_resumed(q, queuety):
    await q.schedules.add("daily", echo, {"say": 1}, cron="@daily")
    await queuety("schedule", "pause", "daily")
    await q.result(int((await queuety("schedule", "trigger", "daily")).stdout))
    assert re.search(r"^daily .* true .* completed", (await queuety("schedule", "list")).stdout, re.MULTILINE)
    await queuety("schedule", "resume", "daily")
    assert (await queuety.json("schedule", "list"))[0]["next_at"]
    await queuety("schedule", "trigger", "weekly", code=3)
