"""Spans, metrics and logs, read back through the real OpenTelemetry SDK."""

import asyncio
import contextlib
import logging
from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, DEFAULT_ON, ParentBasedTraceIdRatio

from contract.parts import HELD, count, echo, ended, fails, finish, flow, held, noop, reaches, run
from queuety_async import Queuety, handler
from queuety_async.runtime.services import telemetry
from queuety_async.testing import MemoryQueuety


class Recorder:
    def __init__(self, sampler=DEFAULT_ON):
        self._exporter, self._reader = InMemorySpanExporter(), InMemoryMetricReader()
        tracers = TracerProvider(sampler, shutdown_on_exit=False)
        tracers.add_span_processor(SimpleSpanProcessor(self._exporter))
        meters = MeterProvider([self._reader], shutdown_on_exit=False)
        self.tracer = tracers.get_tracer("application")
        self.options = {"tracer_provider": tracers, "meter_provider": meters}

    def spans(self, name=None):
        return [span for span in self._exporter.get_finished_spans() if name in (None, span.name)]

    def points(self, name=None):
        (resource,) = self._reader.get_metrics_data().resource_metrics
        metrics = [metric for scope in resource.scope_metrics for metric in scope.metrics]
        return [point for metric in metrics if name in (None, metric.name) for point in metric.data.data_points]

    def total(self, name, field="value"):
        return sum(getattr(point, field) for point in self.points(name))


@pytest.fixture
def seen():
    return Recorder()


@pytest.fixture
async def q(database, seen):
    async with Queuety(database, **seen.options) as q:
        yield q


def attribute(spans, name):
    return [span.attributes.get(name) for span in spans]


async def test_request_children_and_restart_share_one_trace_with_no_span_twice(database, seen, caplog):
    @handler
    async def call_model(state):
        seen.tracer.start_span("model").end()

    @handler
    def in_thread(state):
        seen.tracer.start_span("query").end()

    child = flow("child").then(call_model)
    builder = flow("w").start_agents("v", child).wait_for_agents(name="agents").wait_for_signal("go", name="go")
    async with Queuety(database, **seen.options) as q:
        with seen.tracer.start_as_current_span("request") as request:
            run_id = await q.dispatch(builder.then(in_thread).for_each("v", echo, name="fan"), {"v": [1, 2]})
        await reaches(q, run_id, "waiting_for_signal")
    async with q:
        await finish(q, run_id)
    spans = {span.context.span_id: span for span in seen.spans()}
    assert {span.context.trace_id for span in spans.values()} == {request.get_span_context().trace_id}
    assert Counter((span.name, spans[span.parent.span_id].name) for span in spans.values() if span.parent) == {
        ("dispatch w", "request"): 1,
        ("step call_model", "dispatch w"): 2,
        ("model", "step call_model"): 2,
        ("workflow child", "dispatch w"): 2,
        ("wait agents", "dispatch w"): 1,
        ("wait go", "dispatch w"): 1,
        ("step in_thread", "dispatch w"): 1,
        ("query", "step in_thread"): 1,
        ("step fan", "dispatch w"): 2,
        ("workflow w", "dispatch w"): 1,
    }
    assert [record.message for record in caplog.records if record.name.startswith("opentelemetry")] == []


async def test_each_run_has_one_trace_even_if_its_dispatcher_has_no_sdk(q, database, seen):
    async with Queuety(database, worker=False) as client:
        for _ in range(2):
            await q.result(await client.dispatch(flow("w").then(count).then(count)))
    await run(q, noop)
    traces = Counter(span.context.trace_id for span in seen.spans() if span.attributes["queuety.workflow.name"] == "w")
    assert [*traces.values()] == [3, 3]


async def test_unsampled_request_makes_no_span(q, seen):
    with TracerProvider(ALWAYS_OFF, shutdown_on_exit=False).get_tracer("t").start_as_current_span("request"):
        await run(q, count)
    assert seen.spans() == []
    assert seen.total("queuety.runs") == 1


@pytest.mark.parametrize("source", ["schedule", "dispatcher with no SDK"])
async def test_sampler_keeps_or_drops_whole_traces_of_runs_that_came_with_none(database, source):
    seen = Recorder(ParentBasedTraceIdRatio(0.5))
    builder = flow("w").then(count, "a").run_workflow(flow("child").then(noop))
    async with MemoryQueuety(database, **seen.options) as q:
        if source == "schedule":
            await q.schedules.add("often", builder, every=1)
        else:
            async with Queuety(database, worker=False) as client:
                for _ in range(30):
                    await client.dispatch(builder)
        await q.advance(30)
    assert seen.total("queuety.runs") == 60
    traces = Counter(span.context.trace_id for span in seen.spans())
    assert 0 < len(traces) < 30
    assert len({*traces.values()}) == 1
    assert len(seen.spans("workflow child")) == len(traces)


async def test_step_spans_carry_totals_that_include_the_step(q, seen):
    builder = flow("w").max_cost_units(40).then(count, "a", cost_units=5).then(count, "b", cost_units=2).delay(0)
    info = await ended(q, builder)
    common = {
        "queuety.workflow.id": info.workflow_id,
        "queuety.workflow.name": "w",
        "queuety.workflow.definition_hash": info.definition_hash,
    }
    expected = {
        "dispatch w": {},
        "step a": {"workflow.transitions": 1, "workflow.cost_units": 5, "step.cost_units": 5, "step.name": "a"},
        "step b": {"workflow.transitions": 2, "workflow.cost_units": 7, "step.cost_units": 2, "step.attempt": 1},
        "workflow w": {"workflow.transitions": 3, "workflow.max_cost_units": 40, "workflow.status": "completed"},
    }
    for name, own in expected.items():
        (span,) = seen.spans(name)
        wanted = common | {f"queuety.{key}": value for key, value in own.items()}
        assert {key: span.attributes.get(key) for key in wanted} == wanted
        assert span.status.is_ok and "error.type" not in span.attributes


async def test_each_failed_attempt_has_a_span_with_the_error_type(q, seen):
    @handler(backoff=0, cost_units=3)
    async def flaky(state, ctx):
        if ctx.attempt < 3:
            raise ConnectionError

    await fails(q, flow("w").then(flaky).then(noop).max_cost_units(3))
    steps = seen.spans("step flaky")
    assert attribute(steps, "queuety.step.attempt") == [1, 2, 3]
    assert attribute(steps, "error.type") == ["ConnectionError", "ConnectionError", None]
    assert attribute(steps, "queuety.step.cost_units") == [0, 0, 3]
    (whole,) = seen.spans("workflow w")
    assert (whole.attributes["error.type"], whole.status.status_code) == ("BudgetExceeded", trace.StatusCode.ERROR)


async def test_step_whose_output_is_refused_has_an_error_span_and_no_cost(q, seen):
    await fails(q, flow("w").then(count, "big").max_state_bytes(3))
    assert attribute(seen.spans("step big"), "error.type") == ["BudgetExceeded"]
    assert attribute(seen.spans("step big"), "queuety.step.cost_units") == [0]


async def test_state_reaches_no_span_metric_or_log(q, seen, caplog):
    caplog.set_level(logging.DEBUG)

    @handler(backoff=0)
    async def leak(state):
        raise ValueError(state["card"])

    builder = flow("w").wait_for_signal("go").for_each("items", echo).then(leak)
    run_id = await q.dispatch(builder, {"card": "s3cret", "items": ["s3cret"]}, idempotency_key="s3cret")
    await q.signal(run_id, "go", {"more": "s3cret"})
    await reaches(q, run_id, "failed")
    assert "raised ValueError" in caplog.text
    leaks = [span.to_json() for span in seen.spans()] + [point.to_json() for point in seen.points()]
    leaks += [record.getMessage() for record in caplog.records]
    assert [text for text in leaks if "s3cret" in text] == []


async def test_metrics_count_runs_steps_cost_time_and_waits(q, seen):
    await run(q, flow("w").then(count, cost_units=5).for_each("v", echo), {"v": [1, 2]})
    done, failed, cancelled, _ = await held(q, 4)
    assert seen.total("queuety.run.waiting") == 4
    await finish(q, done)
    await finish(q, failed, fail=True)
    await q.cancel_workflow(cancelled)
    assert seen.total("queuety.run.waiting") == 1
    runs = {tuple(sorted(point.attributes.values())): point.value for point in seen.points("queuety.runs")}
    assert runs == {("completed", "w"): 1, ("completed", "held"): 1, ("failed", "held"): 1, ("cancelled", "held"): 1}
    assert [seen.total(f"queuety.{name}") for name in ("steps", "cost_units")] == [5, 8]
    assert seen.total("queuety.step.duration", "count") == seen.total("queuety.queue.delay", "count") == 5
    assert 0 <= seen.total("queuety.queue.delay", "sum") < 3600
    assert not any("queuety.workflow.id" in point.attributes for point in seen.points())


async def test_waiting_runs_metric_is_right_after_a_restart(database, seen):
    async with Queuety(database) as q:
        run_id, _ = await q.dispatch_many(HELD, [{}, {}])
    async with Queuety(database, **seen.options) as q:
        await finish(q, run_id)
        assert seen.total("queuety.run.waiting") == 1


async def test_gauges_give_each_queues_backlog_and_the_wait_of_its_oldest_call(database, seen, monkeypatch):
    monkeypatch.setattr(telemetry, "_RECOUNT", 0.01)

    async def gauges_become(backlogs, ages):
        async with asyncio.timeout(30):
            for name, wanted in (("backlog", backlogs), ("oldest_age", ages)):
                while wanted != {
                    point.attributes["queuety.queue.name"]: point.value
                    for point in seen.points(f"queuety.queue.{name}")
                }:
                    await asyncio.sleep(0.01)

    async with MemoryQueuety(database, **seen.options) as q:
        await q.budgets.set("empty", 1, on_empty="wait")
        await q.dispatch(flow("poor").then(noop, cost_units=2), budgets=["empty"])
        for queue in ("mail", "sms"):
            await q.queues.pause(queue)
        await q.dispatch(flow("sleeper").delay(days=1).then(noop), queue="sms")
        await q.advance(days=1, seconds=10)
        await q.dispatch(noop, queue="mail", priority="low")
        await q.advance(20)
        await q.dispatch_many(noop, [{}, {}], queue="mail", priority="urgent")
        await q.dispatch(count, queue="mail", fairness_key="acme")
        await gauges_become({"default": 0, "mail": 4, "sms": 1}, {"default": 0, "mail": 20, "sms": 30})
        await q.queues.resume("mail")
        await gauges_become({"default": 0, "mail": 0, "sms": 1}, {"default": 0, "mail": 0, "sms": 30})


async def test_global_sdk_installed_after_start_is_used(spawn):
    child = await spawn("""
        import asyncio, sys
        from opentelemetry import trace
        from queuety_async import Queuety, handler

        @handler
        async def job(state):
            return {"recording": trace.get_current_span().is_recording()}

        async def main():
            async with Queuety(":memory:") as q:
                print(await q.result(await q.dispatch(job)), "opentelemetry.sdk.trace" in sys.modules)
                from opentelemetry.sdk.trace import TracerProvider
                trace.set_tracer_provider(TracerProvider())
                print(await q.result(await q.dispatch(job)))

        asyncio.run(main())
    """)
    assert await child.finish() == ["{'recording': False} False", "{'recording': True}"]


async def test_each_tick_of_a_schedule_has_one_trace_of_its_own(seen):
    async with MemoryQueuety(**seen.options) as q:
        await q.schedules.add("twice", flow("w").then(count).then(noop), every=60)
        await q.advance(120)
    assert sorted(Counter(span.context.trace_id for span in seen.spans()).values()) == [3, 3]


async def test_waiting_metric_counts_runs_by_status_and_not_their_waits(q, seen):
    @handler
    async def ask(ctx):
        await ctx.wait_for_signal("k", "go")

    run_id = await q.dispatch(flow("w").for_each("v", ask), {"v": [1, 2, 3]})
    await reaches(q, run_id, "waiting_for_signal")
    assert seen.total("queuety.run.waiting") == 1
    await q.pause_workflow(run_id)
    assert seen.total("queuety.run.waiting") == 0


async def test_step_span_has_the_reservation_that_a_timeout_forfeited(q, seen):
    @handler(name="telemetry.slow", max_attempts=1)
    async def slow(ctx):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as scope, ctx.reserve(50):
                await ctx.charge(5)
                scope.reschedule(0)
                await asyncio.Event().wait()

    await run(q, flow("w").then(slow, "slow", cost_units=0))
    assert seen.spans("step slow")[0].attributes["queuety.step.cost_units"] == 50
