"""The command on an encrypted database."""

from queuety_async import Queuety
from support.keys import NEW, OLD


async def test_reencrypt_shows_progress_and_leaves_the_first_key_enough(queuety, database, monkeypatch):
    async with Queuety(database, worker=False, encryption_keys=[OLD]) as q:
        await q.dispatch_many("job", [{"n": 1}] * 3)
    assert "no key to encrypt with" in (await queuety("reencrypt", code=2)).stderr
    assert "has no key" in (await queuety("workflow", "status", 1, code=4)).stderr
    for keys, code, said in ((NEW, 4, "Add that key"), (f"{NEW},{OLD[:-3]}", 2, "Key 2 of QUEUETY_ENCRYPTION_KEYS")):
        monkeypatch.setenv("QUEUETY_ENCRYPTION_KEYS", keys)
        assert said in (await queuety("reencrypt", code=code)).stderr

    monkeypatch.setenv("QUEUETY_ENCRYPTION_KEYS", f"{NEW},{OLD}")
    result = await queuety("reencrypt")
    assert "3 of 3 runs (100%)" in result.stderr
    assert result.stdout.startswith("Re-encrypted 3 runs.")

    monkeypatch.setenv("QUEUETY_ENCRYPTION_KEYS", NEW)
    assert await queuety.json("reencrypt") == {"count": 0}
    assert (await queuety.json("workflow", "status", 1))["state"] == {"n": 1}
