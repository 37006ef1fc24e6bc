"""How a job names a project's checkout and a test in it."""

from pydantic import BaseModel, ConfigDict


class Project(BaseModel):
    """A checkout, and how its tests are set up. It has either a folder, or a repository and a commit."""

    model_config = ConfigDict(frozen=True)

    folder: str | None = None  # as the user typed it; a runner opens only those that it was given itself
    repository: str | None = None  # owner/repo
    commit: str | None = None
    extras: list[str] = []  # extras and dependency groups, in place of the usual ones for tests
    requirements: list[str] = []  # what its tests need beyond what it declares
    variables: dict[str, str] = {}  # set for each run of a test


class Launch(BaseModel):
    """How a test is started in the checkout's root, and what that needs. A runner reads it from the files."""

    model_config = ConfigDict(frozen=True)

    # One of these three is given.
    pytest: list[str] = []  # the tests that are selected: ids, files and folders
    script: list[str] = []  # a Python file and its arguments
    command: list[str] = []  # a launcher such as torchrun, and its arguments

    options: list[str] = []  # of pytest
    variables: dict[str, str] = {}  # from `NAME=VALUE` before the command
    file: str | None = None  # the test's own, whose text is the job's snippet
    digest: str = ""  # of that text, by which a trial tells whether it was edited
    package_folders: list[str] = []  # from which its modules are imported
    libraries: list[str] = []  # those of its requirements whose releases can be searched
    oldest_torch: str | None = None  # the lower bound in its requirements
    pythons: str = ""  # its `requires-python`


class ProjectTest(BaseModel):
    model_config = ConfigDict(frozen=True)
    __test__ = False  # pytest would take this class for a test

    project: Project
    id: str  # a pytest id, file or folder; a script with its arguments; or a command
    launch: Launch = Launch()


class SurveyScope(BaseModel):
    """Narrows a plain run of many tests. Both lists hold ids, and `only` also files."""

    model_config = ConfigDict(frozen=True)

    only: list[str] | None = None
    done: list[str] = []
