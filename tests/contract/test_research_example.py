"""examples/research.py, as a real process on real folders."""

import os
from pathlib import Path

import pytest

from queuety_async import Queuety

EXAMPLE = Path(__file__).parents[2] / "examples" / "research.py"

WATCHED = """
    import os, runpy, signal, sys

    example, kill_at = sys.argv.pop(1), int(sys.argv.pop(1))
    opened = []

    def watch(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".locked"):  # Permissions do not stop root.
            raise PermissionError(13, "Permission denied")
        if event == "open" and str(arguments[0]).endswith(".note"):
            opened.append(arguments[0])
            os.write(1, f"opened {arguments[0]}\\n".encode())
            if 0 < kill_at <= len(opened):
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    runpy.run_path(example, run_name="__main__")
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "input").mkdir()
    return tmp_path / "input"


@pytest.fixture
def survey(spawn):
    async def survey(*arguments):
        return "\n".join(await (await spawn(EXAMPLE, *arguments)).finish())

    return survey


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def section(report, heading):
    (found,) = [part for part in report.split("\n\n") if part.startswith(heading)]
    return [" ".join(line.split()) for line in found.splitlines()[1:]]


async def test_report_tells_what_is_in_the_folder(folder, survey):
    tangled = "def tangled(x):\n" + "    if x: x -= 1\n" * 12
    write(
        folder,
        {
            "code/a.py": f'def simple():\n    "Documented."\n{tangled}# FIXME: untangle\n',
            "code/broken.py": "pass\ndef (\n",
            "guide/tea.md": "Oolong [ok](../code/a.py#x) [web](https://x.test)\n[lost](gone.md) `[no](code.md)`\n",
            "guide/copy.md": "Oolong\n",
            "same.md": "Oolong\n",
            ".git/hidden.md": "TODO: not this",
        },
    )
    report = await survey(folder)
    assert report.startswith("5 text files, 22 lines\nLines by type: .py 18, .md 4\n")
    code, guide, _ = section(report, "Largest areas")
    assert code.startswith("code/ 2 18 50% ") and guide.startswith("guide/ 2 3 - ") and "oolong" in guide
    assert section(report, "Longest files")[0] == "16 lines code/a.py"
    assert section(report, "Most complex") == ["12 branches code/a.py:3 tangled"]
    assert section(report, "Notes left") == ["code/a.py:16 FIXME: untangle"]
    assert section(report, "Broken links") == ["guide/tea.md:2 gone.md"]
    assert section(report, "Files with the same text") == ["guide/copy.md = same.md"]
    assert section(report, "Python files that do not parse") == ["code/broken.py:2 invalid syntax"]
    assert report.endswith("Budget: 7 of 50,000 cost units; agents: 1")


async def test_default_folder_is_the_projects_docs(survey):
    report = await survey()
    assert ".md" in report and "tutorial/" in report


async def test_killed_run_is_finished_and_repeats_no_committed_step(folder, tmp_path, spawn, survey):
    write(folder, {f"part{n % 3}/{n}.note": f"word{'s' * n}\n" * n for n in range(60)})

    def opened(child):
        return [line for line in child.lines if line.startswith(f"opened {folder}")]

    killed = await spawn(WATCHED, EXAMPLE, 30, folder)
    assert await killed.wait() == -9
    async with Queuety(tmp_path / "research.db", worker=False) as q:
        (run,) = await q.list_workflows(name="research")
    committed = run.budget["tree_cost_units"] - 1
    assert 10 < committed < 60

    resumed = await spawn(WATCHED, EXAMPLE, 0, folder)
    report = "\n".join(line for line in await resumed.finish() if not line.startswith("opened "))
    assert len(opened(resumed)) == 60 - committed
    assert len({*opened(killed), *opened(resumed)}) == 60
    assert f"Run {run.workflow_id}: " in resumed.stderr
    assert report == await survey(folder, "--database", "undisturbed.db")


async def test_changed_folder_gets_a_fresh_report_even_with_the_database_inside(folder, survey):
    arguments = (folder, "--database", folder / "research.db")
    write(folder, {"a.md": "TODO: one\n"})
    first = await survey(*arguments)
    assert await survey(*arguments) == first
    assert "research.db" not in first
    write(folder, {"a.md": "TODO: two\n"})
    assert await survey(*arguments) == first.replace("one", "two")
    async with Queuety(folder / "research.db", worker=False) as q:
        assert len(await q.list_workflows(name="research")) == 2


async def test_text_reads_the_same_however_it_was_saved(folder, survey):
    text = '# TODO: café\ndef public():\n    "Documented."\n'
    saved = {name: text.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32")}
    saved |= {"crlf": text.replace("\n", "\r\n"), "cr": text.replace("\n", "\r")}
    write(folder, {f"{name}.py": content for name, content in saved.items()})
    report = await survey(folder)
    assert report.startswith("7 text files, 21 lines") and "100%" in report and "do not parse" not in report
    assert section(report, "Notes left") == [f"{name}.py:1 TODO: café" for name in sorted(saved, key="{}.py".format)]
    assert section(report, "Files with the same text")[0].endswith("and 4 more")


async def test_odd_files_are_named_and_no_escape_reaches_the_terminal(folder, spawn):
    write(
        folder,
        {
            "picture.png": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
            "huge.log": b"x" * (4 * 2**20 + 1),
            "secret.locked": "text",
            "empty.md": "",
            "latin.md": "plain\ncafé au lait\n".encode("latin-1"),
            "deep.py": "x = " + "-" * 100_000 + "1",
            "warns.py": '"\\d"\n',
            "\x1b[2J\n/\x1b]0;x\x07.\x9b": "TODO: \x1b[31mred\u202e\n",
        },
    )
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to(folder)
    (folder / "dangling").symlink_to("nowhere")
    child = await spawn(WATCHED, EXAMPLE, 0, folder)
    report = "\n".join(await child.finish())
    assert section(report, "Not read") == [
        "dangling (a symbolic link)",
        "huge.log (larger than 4 MiB)",
        "loop (a symbolic link)",
        "picture.png (binary)",
        "pipe (not a readable file)",
        "secret.locked (Permission denied)",
    ]
    assert section(report, "Files with unreadable characters") == ["latin.md:2"]
    assert section(report, "Python files that do not parse")[0].startswith("deep.py:1")
    assert section(report, "Notes left") == [r"\x1b[2J\n/\x1b]0;x\x07.\x9b:1 TODO: \x1b[31mred\u202e"]
    assert (report + child.stderr).replace("\n", "").isprintable()
    assert "Warning" not in child.stderr


async def test_name_that_is_not_text_is_read(folder, survey):
    try:
        write(folder, {os.fsdecode(b"caf\xe9 100%41.md"): "one\n"})
    except (OSError, UnicodeError):
        pytest.skip("This file system takes only names that are text.")
    assert section(await survey(folder), "Longest files") == [r"1 lines caf\xe9 100%41.md"]


async def test_budget_is_kept_and_what_it_left_out_is_said(folder, survey):
    write(folder, {f"{n}.md": f"{n}\n" for n in range(20)})
    report = await survey(folder, "--budget", 9)
    assert report.startswith("7 text files")
    assert report.endswith("left out 13 files. Raise --budget to cover them.\n\nBudget: 9 of 9 cost units; agents: 2")


async def test_empty_folder_gets_a_report_and_bad_arguments_a_message(folder, tmp_path, spawn, survey):
    assert "no text to report on" in await survey(folder)
    (tmp_path / "notes").write_text("These are my notes.")
    for arguments, says in (
        (["missing"], "missing is not a folder"),
        ([folder, "--budget", 2], "at least 3"),
        ([folder, "--database", "notes"], "another path"),
    ):
        child = await spawn(EXAMPLE, *arguments)
        assert await child.wait() != 0
        assert says in child.stderr and "Traceback" not in child.stderr
