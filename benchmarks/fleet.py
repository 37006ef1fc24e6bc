"""Ten runners against one on the same bot, with trials that only wait; then a real runner's memory.

python -m benchmarks.fleet
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import psutil
from sqlalchemy import func, select

from bot.store.tables import JobRow
from testkit import fake_runner
from testkit.deployment import Deployment
from testkit.fake_executor import job
from testkit.processes import wait_until
from workers.execution.runner import Runner
from workers.settings import RunnerSettings

NO_LIMITS = dict.fromkeys(["AUTHOR_QUOTA", "REPOSITORY_QUOTA", "WRITES_PER_MINUTE", "WRITES_PER_HOUR"], 10**6)
PASSES = "import torch\ntorch.compile(lambda x: x + 1, backend='eager')\n"


def seconds_for(jobs: int, runners: int) -> float:
    """From the first claim to the last comment. The jobs are queued beforehand."""
    names = [f"runner-{number}" for number in range(runners)]
    with tempfile.TemporaryDirectory() as folder, Deployment(Path(folder), runners=names, **NO_LIMITS) as bot:
        wait_until(lambda: bot.health().json()["live_runners"] == {"cpu": runners})
        waiting = [psutil.Process(bot.running[name].pid) for name in names]
        for runner in waiting:
            runner.suspend()
        issues = [
            bot.github.open_issue(fake_runner.body_that(fake_runner.WAITS), author=f"user{n % 20}")
            for n in range(jobs)
        ]
        bot.deliver()

        def queued() -> int:
            with bot.database() as session:
                return session.scalar(select(func.count()).select_from(JobRow))

        wait_until(lambda: queued() == jobs)
        started = time.monotonic()
        for runner in waiting:
            runner.resume()
        wait_until(lambda: all(issue.labels for issue in issues), 3600)
        assert all(len(issue.verdicts) == 1 for issue in issues)
        return time.monotonic() - started


def memory_over(jobs: int) -> list[int]:
    """Of the runner and its warm process, in bytes, after each job. A job is one real trial."""
    work, sizes, me = job("2.6.0", PASSES, versions={"torch": ["2.6.0"]}), [], psutil.Process()
    with closing(Runner(RunnerSettings.load())) as runner:
        for _ in range(jobs):
            assert runner.investigate(work, lambda progress: None).trials
            warm = [
                each
                for process in runner.trials.pool.processes.values()
                for each in psutil.Process(process.child.pid).children()
            ]
            sizes.append(sum(each.memory_info().rss for each in (me, *warm)))
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    jobs = parser.parse_args().jobs
    ten, one = seconds_for(jobs, 10), seconds_for(jobs, 1)
    print(f"{jobs} jobs: one runner {one:.0f} s, ten {ten:.0f} s: {one / ten:.1f} times faster", flush=True)
    sizes = memory_over(jobs)
    print(
        "memory after job",
        ", ".join(f"{n}: {sizes[n - 1] / 10**6:.0f} MB" for n in (jobs // 10, jobs // 2, jobs)),
    )


if __name__ == "__main__":
    main()
