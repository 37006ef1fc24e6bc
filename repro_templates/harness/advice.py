"""What torch itself says of a refusal or a graph break: its explanation, hint and settings."""

from __future__ import annotations

import re
import sys

from repro_templates.harness.request import NAME_LENGTH, Json

# From 2.7 on, torch files each refusal under one of these lists of sentences. The first that fits counts.
HINTS = {"DYNAMO_BUG": "bug", "SUPPORTABLE": "supportable", "FUNDAMENTAL": "fundamental"}
EXPLANATION = re.compile(r"^\s*Explanation: (.+)", re.MULTILINE)
SETTING = re.compile(
    r"\b(torch\.(?:_dynamo\.|_inductor\.|_functorch\.|fx\.experimental\._)config(?:\.[a-z_][a-z_0-9]{0,50}){1,2})"
    r"(?:`? ?(?:=|to) ?`?(True|False))?"
)
# These come with every error, and only hide it or log more of it.
NO_REMEDY = re.compile(r"\.(suppress_errors|verbose|log_level|disable)$")
MOST_SETTINGS = 3


def advice_in(text: str) -> Json:
    lists = sys.modules.get("torch._dynamo.graph_break_hints")
    hints = [hint for name, hint in HINTS.items() if any(each in text for each in getattr(lists, name, ()))]
    explanation = EXPLANATION.search(text)
    named = [(name, value) for name, value in SETTING.findall(text) if not NO_REMEDY.search(name)]
    settings = {name: {"True": True, "False": False}.get(value) for name, value in named[:MOST_SETTINGS]}
    return {
        "explanation": explanation[1].strip()[:NAME_LENGTH] if explanation else None,
        "hint": hints[0] if hints else None,
        "settings": settings,
    }
