"""What `triage` prints and writes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rich.console import Console

from bot.cli.page import write_page
from bot.reading.report import Issue, Report
from bot.writing.comment import write_comment
from bot.writing.issue_page import issue_page_of
from bot.writing.labels import labels_for
from bot.writing.terminal import follow_up_summary, summary
from bot.writing.upstream import upstream_draft
from workers.schema.follow_up import FollowUpResult
from workers.schema.triage import Findings


@dataclass(frozen=True)
class Output:
    issue: Issue
    source: str
    report: Report
    profile: Mapping[str, str]
    form: Literal["table", "comment", "json"]
    page: Path | None

    def verdict(self, findings: Findings, *, is_last: bool) -> None:
        """At once. JSON and a comment are printed whole at the end, so meanwhile standard error has it."""
        if self.form == "table" or not is_last:
            labels = labels_for(self.report, findings, self.profile)
            Console(stderr=self.form != "table").print(summary(self.report, findings, labels))

    def finish(self, findings: Findings, sequel: FollowUpResult) -> None:
        report, name = self.report, self.issue.name
        labels = labels_for(report, findings, self.profile)
        comment = write_comment(report, findings, self.source, sequel, name)
        draft = upstream_draft(report, findings, sequel, name)
        if self.form == "json":
            result = findings.model_dump(mode="json") | sequel.model_dump(
                mode="json", exclude={"wants_upstream"}
            )
            result |= {"upstream": draft and draft.model_dump(), "issue": name}
            print(json.dumps(result | {"labels": labels, "comment": comment}, indent=2))
        elif self.form == "comment":
            print(comment, end="")
        elif sequel != FollowUpResult():
            # Code must come out as it is, however narrow the terminal.
            Console(soft_wrap=True).print(follow_up_summary(sequel, self.source, draft))
        if self.page:
            write_page(
                self.page,
                issue_page_of(self.issue.title, self.source, report, findings, labels, sequel, name),
            )
