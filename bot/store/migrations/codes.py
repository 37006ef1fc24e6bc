"""Converts the sentences in old findings into reason codes. The tables match old data, and never change."""

import ast
import json
import re
from importlib.resources import files
from typing import Any

Json = dict[str, Any]

TABLES = json.loads((files(__package__) / "codes.json").read_text(encoding="utf-8"))
WITH_A_SUBJECT = {
    "the-bug": r"(error|wrong-result|crash|hang|graph-break|recompile)",
    "another-failure": r"another failure \((.+)\)",
    "missing-package": r"the script imports `(.+)`, which the runner doesn't install",
    "missing-setting": r"this release has no (.+)",
}
NOT_RUN = {
    "no-report": r"the trial gave no usable report.*",
    "unsupported-python": r"\S+ \S+ doesn't support Python \S+",
    "not-installed": r"(?:could not be installed|torch can't be|the interpreter given|.* on the index).*",
}
CUSTOM_BACKEND = "only with the script's own backend, so torch may not be at fault"


def with_codes(value: Any) -> Any:
    """Return stored JSON with each finding, trial and workaround in it converted. It is safe to repeat."""
    if isinstance(value, list):
        return [with_codes(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: with_codes(item) for key, item in value.items()}
    if {"status", "outcome"} & fields.keys() and "reason" in fields and "why" not in fields:
        fields["why"] = _reason(fields.pop("reason"))
    if fields.get("problem") and "not_run" not in fields:
        fields |= _not_run(fields["problem"])
    if fields.get("place") == CUSTOM_BACKEND:
        fields["place"] = "custom backend"
    if {"title", "verified"} <= fields.keys() and "kind" not in fields:
        fields |= _workaround(fields.pop("title"))
    if fields.keys() == {"package", "version", "title"}:  # one that a sweep under way has withdrawn
        fields["workaround"] = _workaround(fields.pop("title")) | {"code": "", "verified": True}
    return fields


def _reason(sentence: str | None) -> Json | None:
    if not sentence:
        return None
    if code := TABLES["reasons"].get(sentence):
        return {"code": code, "subject": ""}
    for code, pattern in (WITH_A_SUBJECT | NOT_RUN).items():
        if found := re.fullmatch(pattern, sentence, re.DOTALL):
            return {"code": code, "subject": "".join(found.groups())}
    # What followed a colon was the installer's text. The observation keeps that, for the operator.
    return {"code": "as-stored", "subject": sentence.partition(":")[0]}


def _not_run(problem: str) -> Json:
    why = _reason(problem) or {}
    if why["code"] == "missing-setting":
        return {"not_run": why["code"], "missing_setting": why["subject"]}
    is_known = why["code"] in NOT_RUN or why["code"].endswith("-limit")
    return {"not_run": why["code"] if is_known else "no-report"}


def _workaround(title: str) -> Json:
    if found := re.fullmatch(r"(upgrade|downgrade) to \S+ [^\s,]+(, with the libraries of its date)?", title):
        return {"kind": found[1], "with_libraries": bool(found[2])}
    if found := re.fullmatch(r"keep `(\w+)` out of the graph", title):
        return {"kind": "override", "override": {"uncompiled": found[1]}}
    if found := re.fullmatch(r'(set|pass) `([\w.]+) ?= ?(True|False|\d+|"[\w-]+")`', title):
        field = "settings" if found[1] == "set" else "arguments"
        return {"kind": "override", "override": {field: {found[2]: ast.literal_eval(found[3])}}}
    return {"kind": "remedy", "remedy": {"name": TABLES["remedies"].get(title, ""), "title": title}}
