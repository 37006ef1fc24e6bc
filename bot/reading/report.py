"""An issue as it was written, and what was read from it."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict

from workers.schema.triage import DescribedTensor, ReportedEnvironment, ReportedFailure, ScriptLink


class Comment(BaseModel):
    model_config = ConfigDict(frozen=True)

    body: str
    author: str | None = None


class Report(BaseModel):
    model_config = ConfigDict(frozen=True)

    is_compile: bool
    evidence: list[str] = []  # why it is about torch.compile
    environment: ReportedEnvironment = ReportedEnvironment()
    torch_commit: str | None = None  # where torch was built from source
    snippet: str | None = None  # repaired
    test: str | None = None  # the pytest id that it names
    title: str = ""  # only where the issue gives no version and no date, as it may then name the failure
    earlier_snippets: list[str] = []  # that a reply has corrected, the latest first
    is_script: bool = False  # it was given as a file, with no words
    repairs: list[str] = []  # each change to the snippet, as plain text
    undefined_names: list[str] = []
    tensors: list[DescribedTensor] = []  # that may stand for those names, or for a file that it reads
    syntax_error: str | None = None  # why the snippet doesn't parse, even repaired
    other_code: bool = False  # the failing code may be other than the snippet
    uncomment: bool = False  # the text says that it fails once a line is uncommented
    script_link: bool = False  # the script is behind a link
    links: list[ScriptLink] = []  # those that a runner may fetch it from
    given_script: str | None = None  # from --script, in place of the issue's
    issue_text: str | None = None  # only if the operator's language model may see it
    variables: dict[str, str] = {}
    ranks: int | None = None  # that torchrun is told to start
    failure: ReportedFailure | None = None
    further_errors: list[ReportedFailure] = []
    output: list[str] = []  # the lines that may be what the script printed
    installed: list[str] = []  # the projects that the issue shows to be packages
    passes_through: list[str] = []  # those of them that the traceback reaches from the compiler
    named_packages: list[str] = []  # those that it speaks of, and that may change what the script does
    intermittent: bool = False  # the reporter says that it fails only now and then
    known_failures: list[str] = []  # those whose signature it has
    backend: str | None = None  # another project's compiler, where it is in use
    is_defect: bool = True  # False for a question, a wish, or a complaint of cost with no script


class Issue(BaseModel):
    model_config = ConfigDict(frozen=True)

    title: str
    body: str = ""
    author: str | None = None
    comments: list[Comment] = []
    created_at: datetime | None = None
    name: str | None = None  # owner/repo#123, if it was fetched
    is_private: bool = False
    number: int | None = None
    state: str | None = None  # open or closed, where a file says so
    labels: list[str] = []  # likewise
    is_pull_request: bool = False  # likewise
    is_script: bool = False  # the body is a Python file, and nothing else
    report: Report | None = None  # in place of its text, if it has been read before

    @property
    def public_name(self) -> str | None:
        return None if self.is_private else self.name
