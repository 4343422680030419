"""The public names. Removing or renaming one breaks users, and needs an upgrade step in the changelog."""

import pytest

import queuety_async
from queuety_async import Queuety, handler, testing

EXPORTS = """
    Activity AlreadyStarted Artifact ArtifactInfo BatchInfo BudgetExceeded Capacity Chunk ClaimLost Context CostBudget
    END ErrorInfo EventRejected Family ForEachMode GateInfo HandlerActivity HandlerConflict IncompatibleDatabase
    InvalidPayload InvalidTransition MachineBuilder MachineInfo MissingExtra NonRetryable NotRunning NotWaiting
    OutcomeUnknown Pending Priority QueueStats Queuety QueuetyError RecentEvents RetryAfter ScheduleInfo State
    StepOutline StoreUnavailable Stream Tally TimelineEvent WaitMode WaitTimeout WebhookInfo WorkerInfo
    WorkflowBuilder WorkflowCancelled WorkflowFailed WorkflowFinished WorkflowInfo WorkflowNotFound WorkflowOutline
    WorkflowStatus handler is_handler NotDurable Prepared Run Task TaskFailed Workflow durable task
    BulkProgress FailureGroup RunFilter
    AttemptOutput CallInfo TreeCost WorkflowDigest WorkflowOutput
    Health ScheduleNotFound
    BudgetInfo Money UnknownBudget Usage usd workflow
    ProcessDied SyncQueuety SyncRun SyncStream
    Debounce Decision Duration LimitOptions DamagedData KeyConflict ReplayDiverged
    MissingKey
"""
RUNTIME = """
    approve_workflow backup batch_status cancel_workflow chain cleanup_ctx configure count_gated_workflows
    count_workflows create_batch dispatch dispatch_many
    count_open_gates tree_costs workflow_calls workflow_digest workflow_output
    check_workflows get_run budgets usage export_workflow fork_workflow handler_activity lifespan
    list_workflows machine machine_event machine_status open_gates pause_workflow purge queues recent_events
    reject_workflow replay_workflow result resume_workflow retry_workflow rewind_workflow schedules set_limits
    signal start state_excerpt stop stream submit_workflow_input wait_for_status webhooks workers workflow
    workflow_artifact workflow_artifacts workflow_children workflow_names workflow_outline workflow_state_at
    reencrypt
    delete_workflow delete_workflows scrub health
    workflow_status workflow_timeline
    cancel_workflows failure_groups find retry_workflows
"""
EVERY_BUILDER = """
    checked_definition compensate_on_failure compensate_with definition dispatch dispatch_key idempotency_key
    max_attempts max_cost_units max_for_each_items max_started_workflows max_state_bytes max_transitions
    max_tree_cost_units must_complete_within name on_cancel on_deadline on_failure on_queue prune_state_after
    to_mermaid version with_priority
"""
WORKFLOW = """
    delay for_each parallel repeat_until repeat_while run_workflow start_agents start_workflows then
    wait_for_agent_group wait_for_agents wait_for_approval wait_for_decision wait_for_input wait_for_signal
    wait_for_signals wait_for_workflow wait_for_workflow_group wait_for_workflows
"""
CONTEXT = """
    ask attempt charge chunks current deps emit idempotency_key key_for loop once parkable progress put_artifact
    remaining_cost_units reserve scheduled_at session step_name tag tags wait_for_decision wait_for_signal workflow_id
"""


def names(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


@pytest.mark.parametrize(
    ("module", "expected"),
    [(queuety_async, EXPORTS), (testing, "Dispatch FakeQueuety MemoryQueuety running")],
    ids=["queuety_async", "testing"],
)
def test_module_exports_exactly_these_names(module, expected):
    assert sorted(module.__all__) == sorted(expected.split())
    assert all(hasattr(module, name) for name in module.__all__)


OBJECTS = {
    "runtime": (Queuety(), RUNTIME),
    "queues": (Queuety().queues, "pause resume set_budget set_group_budget stats"),
    "schedules": (Queuety().schedules, "add list pause remove resume trigger"),
    "webhooks": (Queuety().webhooks, "add enable list remove rotate_secret"),
    "workflow": (Queuety.workflow("w"), EVERY_BUILDER + WORKFLOW),
    "machine": (Queuety.machine("m"), EVERY_BUILDER + "action on state"),
    "memory": (testing.MemoryQueuety(), RUNTIME + "advance now override"),
    "fake": (testing.FakeQueuety(), RUNTIME + "advance now override assert_dispatched dispatched"),
}


@pytest.mark.parametrize("which", OBJECTS)
def test_object_has_exactly_these_names(which):
    thing, expected = OBJECTS[which]
    assert names(thing) == set(expected.split())


async def test_context_has_exactly_these_names():
    @handler
    async def look(ctx):
        return sorted(names(ctx))

    async with Queuety(":memory:") as q:
        assert (await q.result(await q.dispatch(look)))["result"] == CONTEXT.split()
