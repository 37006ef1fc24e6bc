"""Defines an Issue as it was written, and the Report that is read from it."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from workers.schema.triage import DescribedTensor, ReportedEnvironment, ReportedFailure, ScriptLink


class Comment(BaseModel):
    model_config = ConfigDict(frozen=True)

    body: str
    author: str | None = None


class Report(BaseModel):
    """Everything that was read from an issue, before anything is run."""

    model_config = ConfigDict(frozen=True)

    is_compile: bool
    evidence: list[str] = []  # why it is about torch.compile
    environment: ReportedEnvironment = ReportedEnvironment()
    torch_commit: str | None = None  # set if torch was built from source
    snippet: str | None = None  # the script, with its repairs
    test: str | None = None  # pytest's arguments for the test that the issue names
    title: str = ""  # kept only if the issue gives neither torch's version nor a date
    earlier_snippets: list[str] = []  # versions that a reply corrected, the latest first
    is_script: bool = False  # the input was a Python file, with no prose
    repairs: list[str] = []  # each change to the snippet, as plain text
    undefined_names: list[str] = []
    tensors: list[DescribedTensor] = []  # described tensors, to stand in for undefined names or files
    syntax_error: str | None = None  # why the snippet doesn't parse, even repaired
    other_code: bool = False  # the code that fails may differ from the snippet
    uncomment: bool = False  # the text says that it fails once a line is uncommented
    script_link: bool = False  # the script is behind a link
    links: list[ScriptLink] = []  # the links from which a runner may fetch the script
    given_script: str | None = None  # from --script, in place of the issue's
    issue_text: str | None = None  # only if the operator's language model may see it
    variables: dict[str, str] = {}  # the environment variables that the script is run with
    ranks: int | None = None  # the number of processes in the issue's torchrun command
    failure: ReportedFailure | None = None
    further_errors: list[ReportedFailure] = []
    output: list[str] = []  # the lines that may be what the script printed
    installed: list[str] = []  # the packages that the issue shows to be installed
    passes_through: list[str] = []  # the packages that the traceback reaches from the compiler
    named_packages: list[str] = []  # packages in the prose that may change what the script does
    intermittent: bool = False  # the reporter says that it fails only now and then
    known_failures: list[str] = []  # the known failures whose signature the issue matches
    backend: str | None = None  # another project's compiler, where it is in use
    is_defect: bool = True  # False for a question, a request, or a complaint of cost with no script


class Issue(BaseModel):
    """An issue and its comments as they were written, from GitHub or from a file."""

    model_config = ConfigDict(frozen=True)

    title: str
    body: str = ""
    author: str | None = None
    comments: list[Comment] = []
    created_at: datetime | None = None
    name: str | None = None  # owner/repo#123, if it was fetched
    is_private: bool = False
    number: int | None = None
    state: str | None = None  # open or closed; only a JSON file gives this and the next two
    labels: list[str] = []
    is_pull_request: bool = False
    is_script: bool = False  # the body is a Python file, and nothing else
    report: Report | None = None  # a saved report, which `read_issue` returns without reading the text

    @property
    def public_name(self) -> str | None:
        return None if self.is_private else self.name
