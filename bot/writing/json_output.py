"""Turns our models into the JSON that the command line and the dashboard give to users."""

from typing import Any

from pydantic import BaseModel

from bot.writing.advice import workaround_title
from bot.writing.history import outcome_on_the_newest
from bot.writing.reasons import reason_text
from workers.schema.triage import Findings, Trial, TryResult, Workaround


def to_json(model: BaseModel) -> dict[str, Any]:
    """Dump a model as JSON data, adding derived keys such as `reason`, the words for a reason code."""
    return model.model_dump(mode="json", context=_derived_keys)


def _derived_keys(model: BaseModel) -> dict[str, str | bool | None]:
    match model:
        case Workaround():
            return {"title": workaround_title(model)}
        case Findings():
            return {
                "reason": reason_text(model.why) or None,
                "test": model.test.id if model.test else None,
                "newest": outcome_on_the_newest(model),
                "by_design": model.by_design,
                "traced_package": model.traced_package,
            }
        case Trial() | TryResult():
            return {"reason": reason_text(model.why)}
    return {}
