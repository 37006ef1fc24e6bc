"""Copying a model with only the fields that a list allows."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel

M = TypeVar("M", bound=BaseModel)

AllowList = Mapping[type[BaseModel], str]  # the names of each model's fields, with spaces between


def keep_allowed(model: M, allowed: AllowList) -> M:
    """At every depth, a field that isn't listed gets its default, or else None."""
    names = allowed.get(type(model), "").split()
    blank = {name: None for name, field in type(model).model_fields.items() if field.is_required()}
    kept: dict[str, Any] = {name: _within(value, allowed) for name, value in model if name in names}
    return model.model_construct(**blank | kept)


def _within(value: object, allowed: AllowList) -> object:
    if isinstance(value, BaseModel):
        return keep_allowed(value, allowed)
    if isinstance(value, list | tuple):
        return type(value)(_within(item, allowed) for item in value)
    if isinstance(value, dict):
        return {key: _within(item, allowed) for key, item in value.items()}
    return value
