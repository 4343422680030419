"""Importing what `module:attribute` names. Only `work`, `dispatch`, `check` and `schedule add` ever do."""

from __future__ import annotations

import os
import sys
from typing import Any

import click

from queuety_async.cli.commands import Exit, Problem

by_name_option = click.option("--by-name", is_flag=True, help="TARGET is a handler's name, although it has a colon.")


def load(reference: str) -> Any:
    """The attribute, or without one the module. The current directory is searched first."""
    import pkgutil
    import traceback

    module, _, attribute = reference.partition(":")
    if module.endswith(".py"):
        raise Problem(f"{module!r} is a file. Name its module, with dots and without .py: app.jobs:q.", Exit.USAGE)
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        where = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
        raise Problem(f"Cannot load {reference!r}: {type(error).__name__}: {error}{where}", Exit.USAGE) from None


def target_of(text: str, by_name: bool) -> Any:
    """What to dispatch: a builder or handler given as `module:attribute`, or else a handler's name."""
    if by_name or ":" not in text:
        return text
    from queuety_async import MachineBuilder, WorkflowBuilder, is_handler

    target = load(text)
    if not (isinstance(target, WorkflowBuilder | MachineBuilder) or is_handler(target)):
        raise Problem(f"{text!r} is a {type(target).__name__}, not a workflow builder or a @handler.", Exit.USAGE)
    return target
