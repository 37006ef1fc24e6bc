"""Loads the known failures in repro_templates/known, and matches them against issues and trials."""

import re
import tomllib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Protocol

from pydantic import BaseModel, ConfigDict

from workers.schema.kinds import Kind
from workers.schema.observation import Error
from workers.schema.triage import Diagnosis, Override, ReportedFailure


class SeenFailure(Protocol):
    """The parts of a trial's failure that a signature is matched against."""

    @property
    def kind(self) -> Kind: ...

    @property
    def evidence(self) -> str: ...

    @property
    def error(self) -> Error | None: ...


class KnownFailureModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Signature(KnownFailureModel):
    """Patterns that recognise a known failure. A pattern that is None matches anything."""

    kind: Kind = "error"
    type: re.Pattern[str] | None = None
    message: re.Pattern[str] | None = None
    line: re.Pattern[str] | None = None  # for the innermost line of the user's code
    # Unrelated bugs share messages, so all of these must also occur in the traceback or the script.
    mentions: list[re.Pattern[str]] = []
    # None of these may occur: they show another cause, or a remedy already in use.
    unless: list[re.Pattern[str]] = []

    def matches(self, kind: Kind, type_: str | None, message: str | None, line: str | None = None) -> bool:
        return (
            kind == self.kind
            and (self.type is None or bool(self.type.fullmatch(type_ or "")))
            and (self.message is None or bool(self.message.search(message or "")))
            and (self.line is None or bool(self.line.search(line or "")))
        )

    def describes(self, failure: SeenFailure) -> bool:
        """Return whether a trial's failure matches this signature, leaving aside `mentions` and `unless`."""
        if error := failure.error:
            return self.matches(failure.kind, error.type, error.message, error.user_code)
        return self.matches(failure.kind, None, failure.evidence)

    def refused_python(self, reported: ReportedFailure | None) -> str | None:
        """Return the Python version that the `python` group of `message` finds in the reported error."""
        found = self.message.search(reported.message or "") if self.message and reported else None
        return found.groupdict().get("python") if found else None

    def is_mentioned_in(self, text: str) -> bool:
        """Return whether the text matches all of `mentions` and none of `unless`."""
        shown = all(pattern.search(text) for pattern in self.mentions)
        return shown and not any(pattern.search(text) for pattern in self.unless)


class Remedy(KnownFailureModel):
    name: str  # stored with findings, so it must not change
    title: str
    code: str
    edits: list[tuple[re.Pattern[str], str]] = []  # regex substitutions that apply the remedy to a script
    disables_compile: bool = False

    @property
    def override(self) -> Override:
        """Return the override that labels the trials of this remedy."""
        return Override(edit=self.title.replace("`", ""))

    def applied_to(self, script: str) -> str | None:
        """Return the script with the remedy's edits, or None if they change nothing."""
        edited = script
        for pattern, replacement in self.edits:
            edited = pattern.sub(replacement, edited)
        return edited if edited != script else None


class KnownFailure(KnownFailureModel):
    name: str
    title: str
    cause: str
    signature: Signature
    script: str | None = None  # None if it needs a package that runners don't install
    versions: dict[str, str] = {}  # the default versions of packages and Python, if the issue gives none
    vary: list[str] = []  # the packages whose releases make a difference
    needs_gpu: bool = False
    # The cause is the machine or code outside the compiled call, so no compiler layer is blamed.
    of_setup: bool = False
    remedies: list[Remedy]

    @property
    def diagnosis(self) -> Diagnosis:
        remedies = [remedy.title for remedy in self.remedies]
        return Diagnosis(name=self.name, title=self.title, cause=self.cause, remedies=remedies)


@cache
def known_failures() -> dict[str, KnownFailure]:
    failures = {}
    for path in sorted((files("repro_templates") / "known").iterdir(), key=lambda path: path.name):
        if path.name.endswith(".toml"):
            name = path.name.removesuffix(".toml")
            failures[name] = KnownFailure(name=name, **tomllib.loads(path.read_text(encoding="utf-8")))
    return failures


def fitting(reported: ReportedFailure | None, text: str) -> list[KnownFailure]:
    """Return the known failures whose signature matches an issue's reported failure and its text."""
    return [
        known
        for known in known_failures().values()
        if reported
        and known.signature.matches(reported.kind, reported.type, reported.message, reported.line)
        and known.signature.is_mentioned_in(text)
    ]


def behind(failure: SeenFailure, script: str, suspected: Sequence[str] = ()) -> KnownFailure | None:
    """Return the first known failure that has a script and whose signature matches the trial's failure.

    `suspected` names those that the issue's text has matched. For them, `mentions` and `unless` are skipped.
    """
    text = f"{failure.evidence}\n{script}"
    for known in known_failures().values():
        is_candidate = known.script and known.signature.describes(failure)
        if is_candidate and (known.name in suspected or known.signature.is_mentioned_in(text)):
            return known
    return None
