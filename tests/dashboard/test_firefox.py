"""Playwright drives only its own build of Firefox, so this speaks WebDriver BiDi to the system's."""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal

import pytest
from websockets.asyncio.client import connect

from dashboard.visiting import settled
from queuety_async import Queuety
from support.postgres import ProgramMissing

# It is to reach no other host, and to start no process that one tab does not need.
PREFERENCES = {"network.dns.disabled": True, "fission.autostart": False, "dom.ipc.processPrelaunch.enabled": False}


@contextlib.asynccontextmanager
async def firefox(profile):
    """Yields a function that sends a command about its tab."""
    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        raise ProgramMissing("Firefox was not found. Install it (`apt-get install firefox-esr`).")
    profile.mkdir()
    (profile / "user.js").write_text(
        "".join(f'user_pref("{name}", {json.dumps(value)});\n' for name, value in PREFERENCES.items())
    )
    process = await asyncio.create_subprocess_exec(
        *(program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0", "about:blank"),
        env=os.environ | {"HOME": str(profile)},
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        while not (address := re.search(r"ws://\S+", line := (await process.stderr.readline()).decode())):
            assert line, "Firefox ended before it listened."
        async with connect(f"{address[0]}/session", proxy=None) as socket:

            async def command(method, **params):
                await socket.send(json.dumps({"id": 1, "method": method, "params": params}))
                answer = json.loads(await socket.recv())
                assert answer["type"] == "success", answer
                return answer["result"]

            await command("session.new", capabilities={})
            tab = (await command("browsingContext.getTree"))["contexts"][0]["context"]
            yield lambda method, **params: command(method, context=tab, target={"context": tab}, **params)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


@pytest.mark.stores("sqlite")
async def test_firefox_signs_in_answers_a_gate_opens_a_dialog_and_stays_live(q, served, tmp_path):
    run_id = await settled(q, Queuety.workflow("w").wait_for_approval().wait_for_signal("go"))
    async with firefox(tmp_path / "profile") as command:

        async def shown(selector):
            """The element's middle, once it is there."""
            script = f"""new Promise(function look(found) {{
                const box = document.querySelector({selector!r})?.getBoundingClientRect();
                if (box?.width) found(JSON.stringify({{x: box.x + box.width / 2 | 0, y: box.y + box.height / 2 | 0}}));
                else setTimeout(look, 50, found);
            }})"""
            return json.loads(
                (await command("script.evaluate", expression=script, awaitPromise=True))["result"]["value"]
            )

        async def click(selector):
            moves = [{"type": "pointerMove", **await shown(selector)}]
            moves += [{"type": kind, "button": 0} for kind in ("pointerDown", "pointerUp")]
            await command("input.performActions", actions=[{"type": "pointer", "id": "mouse", "actions": moves}])

        await command("browsingContext.navigate", url=served.replace("/?", f"/runs/{run_id}?"), wait="complete")
        await click(".gate .primary")
        await shown(".gate.answered")
        await q.signal(run_id, "go")
        await shown("#status .completed")
        await click("[popovertarget=fork-dialog]")
        await shown("#fork-dialog:popover-open select")
