"""What sweeps have seen change: 'fixed in' and 'back in'."""

from collections.abc import Sequence

from packaging.version import Version

from workers.schema.channels import channel_of, commit_of
from workers.schema.triage import Findings, Transition


def version_name(version: str) -> str:
    if commit := commit_of(version):
        return f"main at {commit}"
    return f"{version} (nightly)" if channel_of(version) == "nightly" else version


def git_name(version: str) -> str | None:
    """What the repository calls it. A nightly has no tag."""
    return commit_of(version) or (f"v{version}" if channel_of(version) == "release" else None)


def transition_words(turn: Transition) -> str:
    # Of a nightly or a commit, "in" only says where it was seen.
    if turn.sharp or channel_of(turn.version) != "release":
        return f"{'fixed' if turn.passes else 'back'} in {version_name(turn.version)}"
    return f"{'passing' if turn.passes else 'failing'} again by {turn.version}"


def transition_lines(findings: Findings) -> list[str]:
    """For the verdict comment, whose headline has the first fix already."""
    headline = findings.package, findings.next_good
    return [_line(turn) for turn in _standing(findings) if (turn.package, turn.version) != headline]


def news_comment(turns: Sequence[Transition]) -> str:
    ending = "Each side was run again in a fresh process. The bot's verdict above has the details."
    return "  \n".join([*map(_line, turns), ending])


def is_back(findings: Findings) -> bool:
    relapsed = {history.package for history in [findings, *findings.others] if history.fails_again}
    return any(
        not turn.passes and (turn.package in relapsed or channel_of(turn.version) != "release")
        for turn in _latest(findings)
    )


def is_fixed_ahead(findings: Findings) -> bool:
    """In a nightly, or on a main branch."""
    return any(turn.passes and channel_of(turn.version) != "release" for turn in _latest(findings))


def _line(turn: Transition) -> str:
    before = "still fails" if turn.passes else "passes"
    return f"{turn.package}: **{transition_words(turn)}**. On {version_name(turn.after)} the script {before}."


def _latest(findings: Findings) -> list[Transition]:
    """Of each package, the turn at its newest version."""
    in_order = sorted(findings.turns, key=lambda turn: Version(turn.version))
    return [*{turn.package: turn for turn in in_order}.values()]


def _standing(findings: Findings) -> list[Transition]:
    """The latest, and each package's last turn in a release."""
    released = {turn.package: turn for turn in findings.turns if channel_of(turn.version) == "release"}
    return list(dict.fromkeys([*released.values(), *_latest(findings)]))
