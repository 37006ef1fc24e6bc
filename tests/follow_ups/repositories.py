"""Builds a library's git history, and an executor on which each commit behaves as its flag files say."""

import itertools
import subprocess

from testkit.fake_executor import SCRIPT, FakeExecutor, error, failing, job, passing, releases
from workers.environments.disk_cache import GB, CacheDir
from workers.environments.mirror import Mirror
from workers.follow_ups.steps import Budgets, follow_up
from workers.schema.channels import commit_of
from workers.schema.follow_up import FollowUp, FollowUpRequest
from workers.schema.observation import Observation, Run
from workers.search.investigate import investigate
from workers.search.trials import TrialPool

# Each flag is a file, so that branches merge without conflicts.
PACKAGE = """\
import os

FLAGS = os.listdir(os.path.dirname(__file__))
if "broken" in FLAGS:
    raise ImportError("half a rename")
HAS_BUG = "bug" in FLAGS


def scale(x):
    if HAS_BUG:
        print("scaling")
    return x * 2
"""
UNIMPORTABLE = Observation(
    eager=Run(ended="raised", error=error(stage="script", chain=["ImportError"], call=None))
)


class Repository:
    def __init__(self, folder):
        self.folder = folder
        self.package = folder / "src/diffusers"
        self.numbers = itertools.count()
        self.package.mkdir(parents=True)
        self.git("init", "--initial-branch=trunk")
        (self.package / "__init__.py").write_text(PACKAGE)
        self.commit()

    def git(self, *arguments):
        command = ["git", "-C", self.folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        return subprocess.run(
            [*command, *arguments], check=True, capture_output=True, text=True
        ).stdout.strip()

    def commit(self, flags="", message="Change something", times=1):
        """Make `times` commits and return the first, which adds and removes flags such as `+bug -broken`."""
        for flag in flags.split():
            path = self.package / flag[1:]
            path.write_text("") if flag[0] == "+" else path.unlink()
        (self.package / f"change{next(self.numbers)}.txt").write_text("")
        made = self.save(message)
        for _ in range(times - 1):
            self.commit()
        return made

    def save(self, message):
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def branch(self, name, start="HEAD"):
        self.git("checkout", "-b", name, start)

    def merge(self, name, message="Merge a branch"):
        self.git("checkout", "trunk")
        self.git("merge", "--no-ff", name, "-m", message)
        return self.git("rev-parse", "HEAD")

    def release(self, version, flags=""):
        """Tag a release on a side branch, as diffusers does."""
        self.branch(f"release-{version}")
        made = self.commit(flags, f"Release {version}")
        self.git("tag", "-a", f"v{version}", "-m", version)
        self.git("checkout", "trunk")
        return made

    def pull_request(self, number, flags="", start="trunk"):
        self.branch(f"pull-{number}", start)
        head = self.commit(flags)
        self.git("update-ref", f"refs/pull/{number}/head", head)
        self.git("checkout", "trunk")
        return head

    def flags(self, version):
        return self.git(
            "ls-tree", "--name-only", f"{commit_of(version) or 'v' + version}:src/diffusers"
        ).split()

    def behave(self, experiment):
        flags = self.flags(experiment.cell.packages["diffusers"])
        if "broken" in flags:
            return UNIMPORTABLE
        if "another" in flags:
            return failing(error(user_line=3, chain=["KeyError"], message="'scale'\nand more"))
        return failing() if "bug" in flags else passing()

    def mirror(self, package="diffusers", address=None):
        disk = CacheDir(self.folder.parent / "disk", GB)
        disk.create()
        return Mirror(disk, package, address or str(self.folder))

    def follow(self, reported, behave=None, versions=None, **request):
        """Triage a script over the tagged releases, then run a follow-up and return its result."""
        tags = versions or [tag[1:] for tag in self.git("tag", "--sort=version:refname").split()]
        self.executor = FakeExecutor(
            behave or self.behave, torch=releases(["2.6.0"]), diffusers=releases(tags)
        )
        asked = job("2.6.0", f"import diffusers\n{SCRIPT}", packages={"diffusers": reported})
        return followed(asked, self.executor, {"diffusers": self.mirror()}, **request)


def followed(given, executor, mirrors=None, seconds=600, **request):
    verdict = investigate(given, executor, lambda progress: None)
    assert verdict.status == "reproduced"
    executor.experiments.clear()
    with TrialPool(executor, lambda progress: None, verdict.trials) as pool:
        return follow_up(
            FollowUp(request=FollowUpRequest(**request), verdict=verdict),
            given,
            pool,
            mirrors or {},
            Budgets(seconds, seconds),
        )
