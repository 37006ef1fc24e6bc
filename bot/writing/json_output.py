"""The JSON that users get: a model's fields, and beside each code the words for it."""

from typing import Any

from pydantic import BaseModel

from bot.writing.advice import workaround_title
from bot.writing.history import outcome_on_the_newest
from bot.writing.reasons import reason_text
from workers.schema.triage import Findings, Trial, TryResult, Workaround


def to_json(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", context=_words)


def _words(model: BaseModel) -> dict[str, str | bool | None]:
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
