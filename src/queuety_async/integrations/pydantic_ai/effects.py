"""What a tool does to its agent's run through the `RunContext`, kept with its result and done again on a replay."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from pydantic import TypeAdapter
from pydantic_ai import AgentStreamEvent, RunContext, RunUsage, UserError
from pydantic_ai.exceptions import ToolRetryError

from queuety_async import NonRetryable
from queuety_async.integrations.pydantic_ai.storing import dump_item, load_item, refuse_non_finite

_ANY: TypeAdapter[Any] = TypeAdapter(Any)


@functools.cache
def _events() -> TypeAdapter[Any]:
    return TypeAdapter(AgentStreamEvent)


def _as_json(adapter: TypeAdapter[Any], value: object) -> Any:
    refuse_non_finite(adapter.dump_python(value, by_alias=True), "value")
    return adapter.dump_python(value, mode="json", by_alias=True)


@dataclass(repr=False, kw_only=True)
class Recorder(RunContext[Any]):
    """The context that a tool is given. Each effect is a method's name and its arguments."""

    effects: list[tuple[str, dict[str, Any]]] = field(default_factory=list)

    @classmethod
    def of(cls, ctx: RunContext[Any], usage: RunUsage) -> Recorder:
        recorder = object.__new__(cls)
        vars(recorder).update(vars(ctx), usage=usage, effects=[])
        return recorder

    def _stored(self, method: str, dump: Any, *args: Any) -> Any:
        try:
            return dump(*args)
        except Exception as error:
            raise NonRetryable(
                f"What tool {self.tool_name!r} gave to ctx.{method} cannot be stored. {type(error).__name__}: {error}"
            ) from error

    def _id_of(self, capability: Any) -> Any:
        known = (name for name, each in self.capabilities.items() if each is capability)
        return next(known, getattr(capability, "id", capability))

    def enqueue(self, *content: Any, **options: Any) -> str | None:
        if made := super().enqueue(*content, **options):
            items = [self._stored("enqueue", dump_item, item) for item in content]
            self.effects.append(("enqueue", {"content": items, "id": made, **options}))
        return made

    def dequeue(self, enqueue_id: str) -> bool:
        self.effects.append(("dequeue", {"enqueue_id": enqueue_id}))
        return super().dequeue(enqueue_id)

    def set_enqueue_priority(self, enqueue_id: str, priority: Any) -> bool:
        changed = super().set_enqueue_priority(enqueue_id, priority)
        self.effects.append(("set_enqueue_priority", {"enqueue_id": enqueue_id, "priority": priority}))
        return changed

    async def submit_output(self, tool_name: str, args: dict[str, Any]) -> None:
        effect = "submit_output", {"tool_name": tool_name, "args": self._stored("submit_output", _as_json, _ANY, args)}
        try:
            await super().submit_output(tool_name, args)
        except ToolRetryError:
            self.effects.append(effect)  # It used up an output retry.
            raise
        self.effects.append(effect)

    async def emit(self, event: Any, /) -> Any:
        emitted = await super().emit(event)
        self.effects.append(("emit", {"event": self._stored("emit", _as_json, _events(), event)}))
        return emitted

    def load_capability(self, capability: Any) -> bool:
        loaded = super().load_capability(capability)
        self.effects.append(("load_capability", {"capability": self._id_of(capability)}))
        return loaded

    def unload_capability(self, capability: Any, **options: Any) -> bool:
        unloaded = super().unload_capability(capability, **options)
        self.effects.append(("unload_capability", {"capability": self._id_of(capability), **options}))
        return unloaded

    def request_compaction(self, *, capability: Any = None, **options: Any) -> None:
        super().request_compaction(capability=capability, **options)
        self.effects.append(("request_compaction", {"capability": self._id_of(capability), **options}))

    def cancel(self) -> None:
        self.effects.append(("cancel", {}))
        super().cancel()

    @property
    def in_flight(self) -> NoReturn:
        raise UserError(
            "A tool of a DurableAgent cannot use ctx.in_flight, because a replay would lose that work. "
            "Await the work in the tool, or dispatch it as a job."
        )


async def replay(effects: Iterable[tuple[str, dict[str, Any]]], ctx: RunContext[Any]) -> None:
    for method, given in effects:
        match method:
            case "enqueue":
                first_id = given.pop("id")
                made = ctx.enqueue(*map(load_item, given.pop("content")), **given)
                for pending in ctx.pending_messages or ():
                    if pending.enqueue_id == made:
                        pending.enqueue_id = first_id  # Later effects and stored results name it by that.
            case "submit_output":
                with contextlib.suppress(ToolRetryError):  # What the tool did about a rejection is its result.
                    await ctx.submit_output(**given)
            case "emit":
                await ctx.emit(_events().validate_python(given["event"]))
            case "request_compaction":
                ctx.request_compaction(capability=ctx.capabilities.get(given.pop("capability")), **given)
            case _:
                getattr(ctx, method)(**given)
