"""The follow-ups of `triage`: their flags are checked before the investigation, which may take an hour."""

import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import ValidationError

from bot.cli.record import opened_record
from bot.commands.pull_requests import parse_pull_request
from workers.environments.mirror import parse_repositories
from workers.errors import UnusableInputError
from workers.follow_ups.duplicates import relatives_among
from workers.schema.follow_up import MOST_PULL_REQUESTS, DuplicateCandidate, PullRequest
from workers.schema.triage import Findings


class EarlierResult(Findings):
    """What `triage --json` printed."""

    issue: str | None = None


def repositories_in(flags: Sequence[str]) -> dict[str, str]:
    repositories = parse_repositories(flags, "--repository")
    for package, address in repositories.items():
        if ":" not in address and not Path(address).exists():
            raise UnusableInputError(f"--repository {package}: it is no URL, and no such folder is here")
    return repositories


def pull_requests_in(flags: Sequence[str], issue: str | None) -> list[PullRequest]:
    if len(flags) > MOST_PULL_REQUESTS:
        raise UnusableInputError(f"--try may be given {MOST_PULL_REQUESTS} times")
    found = []
    for flag in flags:
        if not (pull_request := parse_pull_request(flag)):
            raise UnusableInputError(f"--try {flag}: name a pull request, as 123, diffusers#123 or its URL")
        found.append(pull_request.of(issue.partition("#")[0]) if issue else pull_request)
    return list(dict.fromkeys(found))


class Archive:
    """The earlier verdicts among which duplicates are looked for."""

    def __init__(self, folder: Path | None, *, use_database: bool) -> None:
        self._results = list(_results_in(folder.expanduser())) if folder else []
        self._use_database = use_database
        if use_database:
            with opened_record():
                pass

    def relatives(self, findings: Findings, issue: str | None) -> list[DuplicateCandidate]:
        earlier = list(self._results)
        if self._use_database:
            from bot.store.duplicates import candidates, nameable_on  # slow to import

            with opened_record() as database, database() as session:
                earlier += candidates(session, findings, nameable_on(None, None))
        others = {name: each for name, each in earlier if name.lower() != (issue or "").lower()}
        return relatives_among(findings, others.items())


def _results_in(folder: Path) -> Iterator[tuple[str, Findings]]:
    if not folder.is_dir():
        raise UnusableInputError(f"--duplicates-in {folder}: no such folder")
    for path in sorted(folder.glob("*.json")):
        try:
            # An empty one may be where the shell is sending this very run's output.
            if text := path.read_text(encoding="utf-8-sig").strip():
                result = EarlierResult.model_validate_json(text)
                yield result.issue or path.name, result
        except (OSError, UnicodeError, ValidationError):
            print(
                f"compile-triage: {path} is left out: it is not the output of `triage --json`",
                file=sys.stderr,
            )
