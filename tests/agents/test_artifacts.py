import pytest

from queuety_async import Capacity, InvalidPayload, Queuety, WorkflowNotFound, handler

CONTENTS = {
    "bytes": ("bytes", b"\x00\xff"),
    "empty": ("bytes", b""),
    "it's é/../x": ("text", '"quoted"\x00\r\n'),
    "json": ("json", {"big": 2**70}),
    "null": ("json", None),
}


async def test_artifacts_read_back_exactly_and_stay_out_of_state(q, database):
    @handler
    async def step(state, ctx):
        await ctx.put_artifact("json", "overwritten")
        for key, (_, content) in CONTENTS.items():
            await ctx.put_artifact(key, content, kind="draft", metadata={"of": key})

    run = await q.dispatch(step)
    assert await q.result(run) == {}
    async with Queuety(database, worker=False) as other:
        listed = await other.workflow_artifacts(run)
        assert [(each.key, each.kind, each.metadata) for each in listed] == [(k, "draft", {"of": k}) for k in CONTENTS]
        assert listed[0].size == 2
        for key, expected in CONTENTS.items():
            artifact = await other.workflow_artifact(run, key)
            assert (artifact.format, artifact.content) == expected
        assert '"content":"AP8="' in (await other.workflow_artifact(run, "bytes")).model_dump_json()


async def test_missing_artifacts_and_runs_are_told_apart(q):
    @handler
    async def step():
        pass

    run = await q.dispatch(step)
    assert (await q.workflow_artifacts(run), await q.workflow_artifact(run, "none")) == ([], None)
    assert await q.workflow_artifact(2**70, "none") is None
    with pytest.raises(WorkflowNotFound):
        await q.workflow_artifacts(run + 1)
    for key in ("", "\x00", "\ud800"):
        with pytest.raises(ValueError, match="artifact key"):
            await q.workflow_artifact(run, key)


async def test_oversized_artifact_is_refused(database):
    @handler
    async def step(state, ctx):
        for content in (b"x" * 1001, "x" * 1001):
            with pytest.raises(InvalidPayload, match="1,000"):
                await ctx.put_artifact("big", content)

    async with Queuety(database, capacity=Capacity(value_bytes=1000)) as q:
        run = await q.dispatch(step)
        await q.result(run)
        assert await q.workflow_artifacts(run) == []
