"""What makes a job the same job: its model, its source, and the settings that change its results.

This is stored in the output folder, and later releases compare against it. So it holds only what the user
gave: nothing that our own code derives, and no setting that was left at its default.
"""

from __future__ import annotations

import hashlib
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from dataflow_rt.batch.pipeline import Plan
from dataflow_rt.batch.recipe import Reading, option
from dataflow_rt.batch.sources.base import Source
from dataflow_rt.runtime.model import CompiledModel

Identity = dict[str, Any]

_SPEED_ONLY = ("batch_size",)


def identify(model: CompiledModel, source: Source, plan: Plan, reading: Reading) -> Identity:
    given = {x.name: getattr(group, x.name) for group in (plan.recipe, reading) for x in fields(group)}
    given |= plan.encoder.identity() | plan.results.identity()
    if model.options.precision != "float32":
        given["precision"] = model.options.precision
    settings = {
        name: _function_digest(value) if callable(value) else value
        for name, value in given.items()
        if name not in _SPEED_ONLY and value is not False and value not in (None, (), {})
    }
    identity = {
        "model": model.fingerprint,
        "source": source.digest,
        "rows": source.rows,
        "settings": settings,
    }
    return json.loads(json.dumps(identity))


def differences(stored: Identity, now: Identity) -> list[str]:
    found = []
    if stored["model"] != now["model"]:
        found.append("the model is another")
    if (stored["source"], stored["rows"]) != (now["source"], now["rows"]):
        counts = f" (it had {stored['rows']:,} rows, and has {now['rows']:,})"
        found.append("the source has changed" + counts * (stored["rows"] != now["rows"]))
    for name in sorted({*stored["settings"], *now["settings"]}):
        before, after = stored["settings"].get(name), now["settings"].get(name)
        if before != after:
            found.append(f"{option(name)} was {_shown(before)}, and is {_shown(after)}")
    return found


def _shown(value: Any) -> str:
    return "not given" if value is None else json.dumps(value)[:60]


def _function_digest(function: Any) -> str:
    name = getattr(function, "__qualname__", type(function).__qualname__)
    return f"{name} {hashlib.sha256(_describe(function, set()).encode()).hexdigest()[:16]}"


def _describe(value: Any, seen: set[int]) -> str:
    """A function's source, with the data and the functions of its own module that it refers to.

    Lists and dicts that it reaches by name are left out: they are as often a cache or a log as a setting.
    """
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if id(value) in seen:
        return "again"
    seen = seen | {id(value)}
    if isinstance(value, partial):
        return _describe((value.func, value.args, value.keywords), seen)
    if inspect.iscode(value):
        return _describe((value.co_code, value.co_consts, value.co_names), seen)
    if isinstance(value, Mapping):
        return _describe(sorted(value.items(), key=lambda item: str(item[0])), seen)
    if isinstance(value, tuple | list):
        return f"({','.join(_describe(part, seen) for part in value)})"
    if inspect.ismethod(value):
        return _describe((value.__func__, _settings(getattr(value.__self__, "__dict__", {}))), seen)
    if inspect.isfunction(value):
        return _describe_function(value, seen)
    if callable(value) and inspect.ismethod(value.__call__) and not inspect.isclass(value):
        return _describe(value.__call__, seen)
    return getattr(value, "__name__", type(value).__name__)


def _describe_function(function: Any, seen: set[int]) -> str:
    code = function.__code__
    with suppress(OSError, TypeError):  # Bytecode changes with Python's version, so it is the last resort.
        code = inspect.getsource(function)
    variables = inspect.getclosurevars(function)
    reached = {
        name: value
        for name, value in _settings({**variables.globals, **variables.nonlocals}).items()
        if not inspect.isfunction(value) or value.__module__ == function.__module__
    }
    return _describe((code, function.__defaults__, function.__kwdefaults__, reached), seen)


def _settings(variables: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in variables.items() if not isinstance(value, list | dict)}
