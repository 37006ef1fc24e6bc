"""The known failures of repro_templates/known, read as data."""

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
    """What a signature reads of a trial's failure."""

    @property
    def kind(self) -> Kind: ...

    @property
    def evidence(self) -> str: ...

    @property
    def error(self) -> Error | None: ...


class KnownFailureModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Signature(KnownFailureModel):
    kind: Kind = "error"
    type: re.Pattern[str] | None = None
    message: re.Pattern[str] | None = None
    line: re.Pattern[str] | None = None  # the innermost one of the user's own code
    # Unrelated bugs share a message, so the traceback or the script must show each of these too.
    mentions: list[re.Pattern[str]] = []
    unless: list[re.Pattern[str]] = []  # signs of another cause, or that the remedy is in use already

    def names(self, kind: Kind, type_: str | None, message: str | None, line: str | None = None) -> bool:
        return (
            kind == self.kind
            and (self.type is None or bool(self.type.fullmatch(type_ or "")))
            and (self.message is None or bool(self.message.search(message or "")))
            and (self.line is None or bool(self.line.search(line or "")))
        )

    def describes(self, failure: SeenFailure) -> bool:
        if error := failure.error:
            return self.names(failure.kind, error.type, error.message, error.user_code)
        return self.names(failure.kind, None, failure.evidence)

    def refused_python(self, reported: ReportedFailure | None) -> str | None:
        """The Python that the message complains of, where the pattern has a group of that name."""
        found = self.message.search(reported.message or "") if self.message and reported else None
        return found.groupdict().get("python") if found else None

    def is_mentioned_in(self, text: str) -> bool:
        shown = all(pattern.search(text) for pattern in self.mentions)
        return shown and not any(pattern.search(text) for pattern in self.unless)


class Remedy(KnownFailureModel):
    name: str  # stored with findings, so it must not change
    title: str
    code: str
    # Patterns and their replacements, which make the change in the template or in an issue's script.
    edits: list[tuple[re.Pattern[str], str]] = []
    disables_compile: bool = False

    @property
    def override(self) -> Override:
        """Names the edit in its trials."""
        return Override(edit=self.title.replace("`", ""))

    def applied_to(self, script: str) -> str | None:
        edited = script
        for pattern, replacement in self.edits:
            edited = pattern.sub(replacement, edited)
        return edited if edited != script else None


class KnownFailure(KnownFailureModel):
    name: str
    title: str
    cause: str
    signature: Signature
    script: str | None = None  # None if it takes a package that no runner installs
    versions: dict[str, str] = {}  # of packages and of Python, for where the issue gives none
    vary: list[str] = []  # the packages whose releases make a difference
    needs_gpu: bool = False
    of_setup: bool = False  # it lies in the machine or round the compiled call, so no layer is at fault
    remedies: list[Remedy]

    @property
    def diagnosis(self) -> Diagnosis:
        remedies = [remedy.title for remedy in self.remedies]
        return Diagnosis(name=self.name, title=self.title, cause=self.cause, remedies=remedies)


@cache
def known_failures() -> dict[str, KnownFailure]:
    paths = {path.name: path for path in (files("repro_templates") / "known").iterdir()}
    tables = {
        name.removesuffix(".toml"): tomllib.loads(paths[name].read_text(encoding="utf-8"))
        for name in sorted(paths)
        if name.endswith(".toml")
    }
    return {name: KnownFailure(name=name, **table) for name, table in tables.items()}


def fitting(reported: ReportedFailure | None, text: str) -> list[KnownFailure]:
    """Those whose signature an issue has."""
    return [
        known
        for known in known_failures().values()
        if reported
        and known.signature.names(reported.kind, reported.type, reported.message, reported.line)
        and known.signature.is_mentioned_in(text)
    ]


def behind(failure: SeenFailure, script: str, suspected: Sequence[str] = ()) -> KnownFailure | None:
    """The one whose signature a trial's failure has. The issue's text has shown the `suspected`."""
    return next(
        (
            known
            for known in known_failures().values()
            if known.script
            and known.signature.describes(failure)
            and (known.name in suspected or known.signature.is_mentioned_in(f"{failure.evidence}\n{script}"))
        ),
        None,
    )
