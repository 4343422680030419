"""The names that `queuety_async` exports."""

import queuety_async.durable as durable
from queuety_async.app import Queuety
from queuety_async.client.admin.activity import Activity, HandlerActivity, Tally
from queuety_async.client.admin.budgets import BudgetInfo, Usage
from queuety_async.client.admin.health import Health
from queuety_async.client.admin.queues import CostBudget, QueueStats
from queuety_async.client.admin.schedules import ScheduleInfo
from queuety_async.client.admin.webhooks import WebhookInfo
from queuety_async.client.blocking.stream import SyncStream
from queuety_async.client.finding import FailureGroup
from queuety_async.client.functions.decorators import task, workflow
from queuety_async.client.functions.run import Run
from queuety_async.client.functions.sync_run import SyncRun
from queuety_async.client.functions.targets import Task, Workflow
from queuety_async.client.history.calls import CallInfo
from queuety_async.client.history.digest import WorkflowDigest
from queuety_async.client.history.output import AttemptOutput, WorkflowOutput
from queuety_async.client.history.recent import RecentEvents
from queuety_async.client.history.timeline import TimelineEvent
from queuety_async.client.jobs import BatchInfo
from queuety_async.client.machines import MachineInfo
from queuety_async.client.options import LimitOptions, Prepared
from queuety_async.client.runs.artifacts import Artifact, ArtifactInfo
from queuety_async.client.runs.bulk import BulkProgress
from queuety_async.client.runs.costs import TreeCost
from queuety_async.client.runs.filters import RunFilter
from queuety_async.client.runs.info import WorkflowInfo
from queuety_async.client.runs.inspecting import Family
from queuety_async.client.runs.outline import GateInfo, Pending, StepOutline, WorkflowOutline
from queuety_async.client.runs.workers import WorkerInfo
from queuety_async.client.streams.chunks import Chunk
from queuety_async.client.streams.reader import Stream
from queuety_async.definition.arguments import Duration
from queuety_async.definition.builder import WorkflowBuilder
from queuety_async.definition.debounce import Debounce
from queuety_async.definition.enums import END, ForEachMode, Priority, WaitMode, WorkflowStatus
from queuety_async.definition.handlers import is_handler
from queuety_async.definition.machine import MachineBuilder
from queuety_async.definition.money import Money, usd
from queuety_async.definition.registering import handler
from queuety_async.definition.state import State
from queuety_async.durable import Decision
from queuety_async.errors import (
    AlreadyStarted,
    BudgetExceeded,
    ClaimLost,
    DamagedData,
    ErrorInfo,
    EventRejected,
    HandlerConflict,
    IncompatibleDatabase,
    InvalidPayload,
    InvalidTransition,
    KeyConflict,
    MissingExtra,
    MissingKey,
    NonRetryable,
    NotDurable,
    NotRunning,
    NotWaiting,
    OutcomeUnknown,
    ProcessDied,
    QueuetyError,
    ReplayDiverged,
    RetryAfter,
    ScheduleNotFound,
    StoreUnavailable,
    TaskFailed,
    UnknownBudget,
    WaitTimeout,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowFinished,
    WorkflowNotFound,
)
from queuety_async.runtime.handlers.context import Context
from queuety_async.sync import SyncQueuety
from queuety_async.values import Capacity

__all__ = [
    "END",
    "Activity",
    "AlreadyStarted",
    "Artifact",
    "ArtifactInfo",
    "AttemptOutput",
    "BatchInfo",
    "BudgetExceeded",
    "BudgetInfo",
    "BulkProgress",
    "CallInfo",
    "Capacity",
    "Chunk",
    "ClaimLost",
    "Context",
    "CostBudget",
    "DamagedData",
    "Debounce",
    "Decision",
    "Duration",
    "ErrorInfo",
    "EventRejected",
    "FailureGroup",
    "Family",
    "ForEachMode",
    "GateInfo",
    "HandlerActivity",
    "HandlerConflict",
    "Health",
    "IncompatibleDatabase",
    "InvalidPayload",
    "InvalidTransition",
    "KeyConflict",
    "LimitOptions",
    "MachineBuilder",
    "MachineInfo",
    "MissingExtra",
    "MissingKey",
    "Money",
    "NonRetryable",
    "NotDurable",
    "NotRunning",
    "NotWaiting",
    "OutcomeUnknown",
    "Pending",
    "Prepared",
    "Priority",
    "ProcessDied",
    "QueueStats",
    "Queuety",
    "QueuetyError",
    "RecentEvents",
    "ReplayDiverged",
    "RetryAfter",
    "Run",
    "RunFilter",
    "ScheduleInfo",
    "ScheduleNotFound",
    "State",
    "StepOutline",
    "StoreUnavailable",
    "Stream",
    "SyncQueuety",
    "SyncRun",
    "SyncStream",
    "Tally",
    "Task",
    "TaskFailed",
    "TimelineEvent",
    "TreeCost",
    "UnknownBudget",
    "Usage",
    "WaitMode",
    "WaitTimeout",
    "WebhookInfo",
    "WorkerInfo",
    "Workflow",
    "WorkflowBuilder",
    "WorkflowCancelled",
    "WorkflowDigest",
    "WorkflowFailed",
    "WorkflowFinished",
    "WorkflowInfo",
    "WorkflowNotFound",
    "WorkflowOutline",
    "WorkflowOutput",
    "WorkflowStatus",
    "durable",
    "handler",
    "is_handler",
    "task",
    "usd",
    "workflow",
]
