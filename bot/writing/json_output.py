"""The JSON that users get: a model's fields, and beside each code the words for it."""

from typing import Any

from pydantic import BaseModel

from bot.writing.reasons import reason_text
from bot.writing.workarounds import workaround_title
from workers.schema.triage import Findings, Trial, TryResult, Workaround


def to_json(model: BaseModel) -> dict[str, Any]:
    return model.model_dump(mode="json", context=_words)


def _words(model: BaseModel) -> dict[str, str | None]:
    match model:
        case Workaround():
            return {"title": workaround_title(model)}
        case Findings():
            return {"reason": reason_text(model.why) or None}
        case Trial() | TryResult():
            return {"reason": reason_text(model.why)}
    return {}
