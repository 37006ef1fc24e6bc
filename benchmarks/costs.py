"""Triages two real regressions of cost again and again, and the next pair of releases, which is unchanged."""

import argparse
from collections import Counter
from contextlib import closing

from bot.jobs import default_matrix, plan
from bot.reading.reader import read_issue
from bot.reading.report import Issue
from bot.writing.verdict import describe_cost
from workers.execution.runner import Runner
from workers.schema.triage import Job
from workers.settings import RunnerSettings

ISSUES = {
    "Returning views has become slower": """
import torch
rows = torch.compile(lambda x: [x.view(2, 2).t()[0] for _ in range(10)], backend="aot_eager")
x = torch.ones(4, requires_grad=True)
for _ in range(100):
    rows(x)
""",
    "Compile time of a stack of layers has gone up": """
import torch
from torch import nn
model = nn.Sequential(*[nn.Sequential(nn.LayerNorm(4), nn.ReLU(), nn.Dropout(0)) for _ in range(110)])
torch.compile(lambda x: model(x), backend="eager")(torch.ones(2, 4))
""",
}
CHANGED, UNCHANGED = ("2.4.1", "2.5.1"), ("2.5.1", "2.6.0")


def first_bad_releases(
    runner: Runner, title: str, releases: tuple[str, str], repeats: int
) -> Counter[str | None]:
    older, newer = releases
    body = f"It was fine on torch {older}.\n\n```python{ISSUES[title]}```\n\nPyTorch version: {newer}"
    job = plan(read_issue(Issue(title=title, body=body)), default_matrix(versions=[f"torch={older},{newer}"]))
    assert isinstance(job, Job)
    found: Counter[str | None] = Counter()
    for _ in range(repeats):
        findings = runner.investigate(job, lambda progress: None)
        found[findings.first_bad] += 1
        print(
            f"  {findings.first_bad}: {findings.measurement and describe_cost(findings.measurement)}",
            flush=True,
        )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--changed", type=int, default=5, help="triages of each regression")
    parser.add_argument("--unchanged", type=int, default=10, help="triages of each script on the next pair")
    options = parser.parse_args()
    with closing(Runner(RunnerSettings.load())) as runner:
        for releases, repeats in ((CHANGED, options.changed), (UNCHANGED, options.unchanged)):
            for title in ISSUES:
                print(f"{title}, {releases}: {dict(first_bad_releases(runner, title, releases, repeats))}")


if __name__ == "__main__":
    main()
