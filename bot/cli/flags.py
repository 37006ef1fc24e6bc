"""The flags that `triage` and `scrub` share."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from bot.writing.labels import ProfileName
from workers.errors import UnusableInputError

if TYPE_CHECKING:
    from workers.schema.follow_up import Step


def _after(meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel="After the verdict")


def _of_project(meaning: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=meaning, metavar=metavar, rich_help_panel="A project's tests")


ExitCode = Annotated[
    bool, _of_project("Exit with status 3 if a test does not pass on the newest release.", "--exit-code")
]
JUnit = Annotated[
    Path | None,
    _of_project(
        "Also write the result as JUnit XML.", "--junit", "--junit-xml", "--junitxml", metavar="FILE"
    ),
]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="Default: cpu.")]
Python = Annotated[
    str | None,
    typer.Option(
        metavar="3.X", help="Default: the reporter's, unless another supports more of the releases."
    ),
]
Versions = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PACKAGE=V,V", help="Limit a package to these releases; one pins it. May be repeated."
    ),
]
Labels = Annotated[ProfileName | None, typer.Option(help="Whose names the labels have. Default: neutral.")]
Interpreter = Annotated[
    str | None, typer.Option(metavar="PYTHON", help="Try this Python's own torch, beside any --versions.")
]
Project = Annotated[str | None, _of_project("The checkout in which SOURCE is a test.", metavar="DIR")]
Extras = Annotated[
    list[str] | None,
    _of_project(
        "An extra, dependency group or requirements file to install. May be repeated.",
        "--extra",
        metavar="NAME",
    ),
]
Requirements = Annotated[
    list[str] | None,
    _of_project("A further package to install. May be repeated.", "--with", metavar="REQUIREMENT"),
]
Variables = Annotated[
    list[str] | None, _of_project("A variable for the tests. May be repeated.", "--env", metavar="NAME=VALUE")
]
Arguments = Annotated[
    list[str] | None,
    typer.Argument(help="With --project: more tests, or after -- a script's or pytest's arguments."),
]
Repository = Annotated[
    list[str] | None,
    _after(
        "A package's git repository. Without --try it implies --commit, or for torch --suspects.",
        metavar="PACKAGE=URL",
    ),
]
Cause = Annotated[
    bool, _after("Find the functions whose change broke it or fixed it, and give a patch.", "--cause")
]
Commit = Annotated[bool, _after("Find the commits that broke it and fixed it.", "--commit")]
Suspects = Annotated[
    bool, _after("Test the commits of torch that change the cause, and list the rest.", "--suspects")
]
PullRequests = Annotated[
    list[str] | None,
    _after("Run the script on a pull request's head and base. Up to five.", "--try", metavar="NUMBER"),
]
Minimise = Annotated[bool, _after("Shrink the script, and offer it as a test.", "--minimise", "--minimize")]
Duplicates = Annotated[bool, _after("Look for the same bug in the App's database.", "--duplicates")]
DuplicatesIn = Annotated[Path | None, _after("Look for it among saved outputs of --json.", metavar="FOLDER")]
Upstream = Annotated[bool, _after("Draft a report for PyTorch's tracker.", "--upstream")]


def steps_in(
    repositories: Collection[str], pull_requests: Sequence[str] | None, **flags: object
) -> list["Step"]:
    """`flags` are by the names of their steps."""
    from workers.schema.follow_up import Step

    implied = set() if pull_requests else set(repositories)
    flags["suspects"] = flags["suspects"] or "torch" in implied
    flags["commit"] = flags["commit"] or implied - {"torch"}
    return [step for step in get_args(Step) if flags[step]]


def refuse_given(flags: Mapping[str, object], why: str) -> None:
    """`flags` are the values by name."""
    if given := [name for name, value in flags.items() if value]:
        raise UnusableInputError(f"{given[0]} {why}")
