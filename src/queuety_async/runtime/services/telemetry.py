"""OpenTelemetry spans and metrics. They report only what has been committed, and never any state."""

from __future__ import annotations

import asyncio
import contextlib
import functools
from collections.abc import Callable, Iterator
from random import Random
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from queuety_async.core import traces
from queuety_async.core.model.events import Attempted, Charged, Finished, Stepped, WaitClosed
from queuety_async.core.model.run import CLEANUP_ROLES, Run
from queuety_async.core.spending import budgets
from queuety_async.definition.models import Definition
from queuety_async.errors import MissingKey, StoreUnavailable
from queuety_async.runtime.handlers.attempt import Attempt
from queuety_async.runtime.services import backlog
from queuety_async.runtime.settings import Settings
from queuety_async.store.queries import Loader, runs

_PROPAGATOR = TraceContextTextMapPropagator()
_RECOUNT = 15.0
_RULINGS_KEPT = 4096
_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)


def _stored(span: trace.Span) -> str:
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers, trace.set_span_in_context(span))
    return f"{headers['traceparent']} {headers.get('tracestate', '')}".rstrip()


@functools.lru_cache(maxsize=1024)
def _extracted(stored: str | None) -> context.Context:
    traceparent, _, tracestate = (stored or "").partition(" ")
    return _PROPAGATOR.extract({"traceparent": traceparent, "tracestate": tracestate}, context.Context())


def _attributes(run: Run) -> dict[str, Any]:
    return {
        "queuety.workflow.id": run.id,
        "queuety.workflow.name": run.definition.name,
        "queuety.workflow.status": run.status,
        "queuety.workflow.definition_hash": run.definition.hash,
        **{f"queuety.workflow.{name}": value for name, value in budgets.report(run).items()},
    }


def _dispatch_span(definition: Definition) -> tuple[str, dict[str, str]]:
    attributes = {"queuety.workflow.name": definition.name, "queuety.workflow.definition_hash": definition.hash}
    return f"dispatch {definition.name}", attributes


def _mark_failed(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


class Telemetry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._random = Random()
        self._rulings: dict[str, str] = {}
        self._tracer = trace.get_tracer("queuety_async", tracer_provider=settings.tracer_provider)
        meter = metrics.get_meter("queuety_async", meter_provider=settings.meter_provider)
        self._runs = meter.create_counter("queuety.runs", "{run}", "Runs that ended, by status.")
        self._steps = meter.create_counter("queuety.steps", "{step}", "Transitions made.")
        self._cost = meter.create_counter("queuety.cost_units", "{unit}", "Declared and charged cost.")
        self._waiting: int | None = None
        """As last counted in the database, and since then moved by this process's own commits."""
        self._gauge = meter.create_gauge("queuety.run.waiting", "{run}", "Runs waiting, in the whole database.")
        self._backlogs = dict.fromkeys(settings.queues or ["default"], backlog.Backlog())
        self._backlog = meter.create_gauge("queuety.queue.backlog", "{call}", "Calls that are ready and not started.")
        self._oldest = meter.create_gauge("queuety.queue.oldest_age", "s", "How long the oldest of those has waited.")
        histogram = functools.partial(meter.create_histogram, unit="s", explicit_bucket_boundaries_advisory=_BUCKETS)
        self._duration = histogram("queuety.step.duration", description="Time in a handler, per attempt.")
        self._delay = histogram("queuety.queue.delay", description="Time from ready to started, per attempt.")
        self.enabled = False
        self.refresh()

    def refresh(self) -> None:
        """An SDK may be installed at any time. Until it is, no attribute is even computed."""
        if not self.enabled:
            tracers = self._settings.tracer_provider or trace.get_tracer_provider()
            self.enabled = self.metered or type(tracers).__module__ != "opentelemetry.trace"

    @property
    def metered(self) -> bool:
        provider = self._settings.meter_provider or metrics.get_meter_provider()
        return type(provider).__module__ != "opentelemetry.metrics._internal"

    async def count_waiting(self, reader: Loader) -> None:
        """A wait may open in one process and close in another, so only the database knows how many there are."""
        if self.metered:
            with contextlib.suppress(StoreUnavailable, MissingKey):
                self._waiting = await runs.count_waiting(reader.fetch)
                found = await backlog.measure(reader, self._settings.clock())
                # A queue that has been worked off must say 0, or its last figure would keep an alert firing.
                self._backlogs = dict.fromkeys(self._backlogs, backlog.Backlog()) | found
                self._show_counts()

    def _show_counts(self) -> None:
        self.move_waiting(0)
        for queue, (calls, oldest_age) in self._backlogs.items():
            self._backlog.set(calls, {"queuety.queue.name": queue})
            self._oldest.set(oldest_age, {"queuety.queue.name": queue})

    async def keep_counting(self, reader: Loader) -> None:
        while True:
            await asyncio.sleep(_RECOUNT)
            await self.count_waiting(reader)

    def move_waiting(self, change: int) -> None:
        if self._waiting is not None:
            self._waiting = max(0, self._waiting + change)
            self._gauge.set(self._waiting)

    @contextlib.contextmanager
    def dispatching(self, definition: Definition) -> Iterator[tuple[str, trace.Span]]:
        """Yields the trace context to store with the run, and the dispatch span."""
        name, attributes = _dispatch_span(definition)
        span = self._tracer.start_span(name, kind=trace.SpanKind.PRODUCER, attributes=attributes)
        self.enabled = self.enabled or span.is_recording()
        # Without an SDK here, a worker that has one still needs one trace for the whole run.
        stored = _stored(span) if span.get_span_context().is_valid else traces.fresh(self._random)
        try:
            yield stored, span
        except Exception as error:
            _mark_failed(span, type(error).__name__)
            raise
        finally:
            span.end()

    def _parent(self, run: Run) -> context.Context:
        stored = run.origin.trace
        if stored and traces.is_fresh(stored):
            stored = self._rulings.get(stored) or self._sample(stored, run.definition)
        return _extracted(stored)

    def _sample(self, stored: str, definition: Definition) -> str:
        """Ask the sampler what it would have said of the dispatch. One that goes by the id says so in every process."""
        sampler = getattr(self._settings.tracer_provider or trace.get_tracer_provider(), "sampler", None)
        if sampler is None:
            return stored
        trace_id = trace.get_current_span(_extracted(stored)).get_span_context().trace_id
        name, attributes = _dispatch_span(definition)
        result = sampler.should_sample(context.Context(), trace_id, name, trace.SpanKind.PRODUCER, attributes)
        if len(self._rulings) >= _RULINGS_KEPT:
            del self._rulings[next(iter(self._rulings))]
        self._rulings[stored] = stored if result.decision.is_sampled() else stored.removesuffix("01") + "00"
        return self._rulings[stored]

    def attempt_started(self, attempt: Attempt, now: float) -> Callable[[], None]:
        """Make the attempt's span current. Returns what to call when the handler has ended."""
        run, task = attempt.run, attempt.task
        attributes: dict[str, Any] = {
            "queuety.workflow.id": run.id,
            "queuety.workflow.name": run.definition.name,
            "queuety.step.name": attempt.step_name,
            "queuety.step.attempt": attempt.attempt,
            "queuety.step.role": task.role,
        }
        if task.role == "branch":
            attributes["queuety.step.branch"] = task.index
        parent = self._parent(run)
        attempt.span = self._tracer.start_span(
            f"step {attempt.step_name}", parent, attributes=attributes, start_time=_nanoseconds(now)
        )
        token = context.attach(trace.set_span_in_context(attempt.span, parent))
        labels = {"queuety.workflow.name": run.definition.name, "queuety.step.name": attempt.step_name}
        self._delay.record(max(0, now - (task.since or run.updated_at)), labels)

        def ended() -> None:
            attempt.ended_at = self._settings.clock()
            self._duration.record(max(0, attempt.ended_at - now), labels)
            context.detach(token)

        return ended

    def attempt_committed(self, attempt: Attempt, run: Run) -> None:
        """The span ends only now, so that its totals include the attempt."""
        span, report = attempt.span, attempt.report
        assert report
        paid = attempt.call.cost_units if report.totals else 0
        span.set_attributes(_attributes(run) | {"queuety.step.cost_units": paid + attempt.charged})
        if report.totals:
            span.set_attribute("queuety.workflow.transitions", report.totals[0])
            span.set_attribute("queuety.workflow.cost_units", report.totals[1])
        if report.error:
            _mark_failed(span, report.error.type)
        elif report.outcome == "ok" and not report.totals and run.error and attempt.task.role not in CLEANUP_ROLES:
            _mark_failed(span, run.error.type)  # Its output was refused.
        span.end(_nanoseconds(attempt.ended_at or self._settings.clock()))

    def committed(self, run: Run) -> None:
        """Report the events of a commit."""
        name = run.definition.name
        labels = {"queuety.workflow.name": name}
        for event in run.events:
            if isinstance(event, Stepped):
                self._steps.add(1, labels)
            elif isinstance(event, (Attempted, Charged)):
                if event.cost_units:
                    self._cost.add(event.cost_units, labels)
            elif isinstance(event, WaitClosed):
                step = run.definition.step_name(event.step)
                details = {
                    "queuety.step.name": step,
                    "queuety.wait.type": event.wait_type,
                    "queuety.wait.outcome": event.outcome,
                }
                self._span(run, f"wait {step}", event.since, event.at, details)
            elif isinstance(event, Finished):
                self._runs.add(1, labels | {"queuety.workflow.status": str(event.status)})
                error = run.error.type if event.status == "failed" and run.error else None
                self._span(run, f"workflow {name}", run.created_at, event.at, {}, error)

    def _span(
        self, run: Run, name: str, start: float, end: float, details: dict[str, Any], error: str | None = None
    ) -> None:
        attributes = _attributes(run) | details
        span = self._tracer.start_span(name, self._parent(run), attributes=attributes, start_time=_nanoseconds(start))
        if error:
            _mark_failed(span, error)
        span.end(_nanoseconds(end))
