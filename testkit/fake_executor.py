"""An executor whose releases behave as a test says, and the observations that it hands out."""

import json
import re
import threading
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from workers.environments.releases import Release
from workers.schema.observation import Comparison, Error, Observation, ReproducerRun, Run
from workers.schema.triage import Job, Matrix, ReportedEnvironment
from workers.search.executor import TrialResult
from workers.search.investigate import investigate
from workers.verdict.costs import amount_in
from workers.verdict.failure import failures_in, setup_failures

SCRIPT = "import torch\n\ndef f(x):\n    return x + 1\n\ntorch.compile(f)(torch.ones(1))\n"
EAGER = Run(ended="finished", calls=1)


def error(**fields):
    usual = {"stage": "dynamo", "chain": ["Unsupported"], "message": "cannot trace this", "call": 0}
    return Error(**usual | {"script_line": 6, "user_line": 4, "traceback": "Traceback"} | fields)


def passing(result="identical", **fields):
    run = Run(**{"ended": "finished", "calls": 1, "graphs": 1, "backends": ["inductor"]} | fields)
    return Observation(eager=EAGER, compiled=run, comparison=Comparison(result=result))


def failing(raised=None, **fields):
    raised = raised or error()
    run = Run(
        **{"ended": "raised", "calls": 1, "error": raised, "call_errors": [raised], "backends": ["inductor"]}
        | fields
    )
    return Observation(eager=EAGER, compiled=run)


WITHOUT_GPU = Observation(eager=Run(ended="raised", used_gpu=True))
MARKS = {"+": passing(), "x": failing(), "?": failing(error(user_line=3))}


def releases(versions, pythons=("3.11",), first_day=0):
    start = datetime(2023, 1, 1, tzinfo=UTC)
    return [
        Release(version, start + timedelta(days=first_day + 100 * place), frozenset(pythons))
        for place, version in enumerate(versions)
    ]


class FakeExecutor:
    width = 2
    keeps_traces = False

    def __init__(self, behave, pythons=("3.11",), nightlies=(), **offered):
        self.behave = behave
        self.offered = offered
        self.pythons = lambda: list(pythons)
        self.nightlies = lambda: releases(nightlies)
        self.experiments = []
        self.lock = threading.Lock()

    def releases(self, package):
        return self.offered.get(package, [])

    def source_of(self, package, version, file):
        return None

    def has_weights_for(self, script):
        return False

    def matching_releases(self, cell, packages):
        minor = int(cell.packages["torch"].split(".")[1])
        return {name: f"0.{minor + 15}.0" if name == "torchvision" else f"2.{minor}.0" for name in packages}

    def find_wheel(self, name, version, date, python):
        return None

    def interrupt(self):
        self.interrupted = True

    def observe(self, experiment, on_work):
        with self.lock:
            self.experiments.append(experiment)
            is_stranded = experiment.cell.device == "cpu" and re.search("['\"]cuda", experiment.script)
            if experiment.is_reproducer:
                return TrialResult(
                    Observation(reproducer=ReproducerRun(exit_status=self.plainly(experiment))), 1.0, True
                )
            return TrialResult(WITHOUT_GPU if is_stranded else self.behave(experiment), 1.0, experiment.fresh)

    def plainly(self, experiment):
        """The exit status of a reproducer, which here sees what the harness sees with each of its seeds."""
        listed = re.search(r"for seed in (\[[\d, ]+\])", experiment.script)
        for seed in json.loads(listed[1]) if listed else [experiment.seed]:
            seen = self.behave(replace(experiment, script=self.script_in(experiment.script), seed=seed))
            if seen.compiled and seen.compiled.cost:
                return int(
                    self.cost_of(experiment, seen) > float(re.search(r"cost <= (\S+)", experiment.script)[1])
                )
            kind = {"graph_breaks": "graph-break", "recompiles": "recompile", "Timeout (": "hang"}
            looking_for = next((kind[word] for word in kind if word in experiment.script), None)
            if failures_in(seen, looking_for) or setup_failures(seen):
                return 1
            if not seen.compiled or seen.compiled.ended != "finished":
                return 125
        return 0

    def script_in(self, reproducer):
        scripts = {each.script for each in self.experiments if not each.is_reproducer}
        held = [each for each in scripts if all(line in reproducer for line in each.splitlines())]
        return max(held, key=len, default=reproducer)

    @staticmethod
    def cost_of(experiment, seen):
        eager, compiled = (amount_in(run, experiment.measure) for run in (seen.eager, seen.compiled))
        return compiled / eager if experiment.measure == "slow" else compiled


def history_executor(history, **more):
    """'2.1.0+ 2.2.0x 2.3.0?': + passes, x has the bug, ? has another."""
    marks = {word[:-1]: MARKS[word[-1]] for word in history.split()}
    torch = releases([version for version in marks if "dev" not in version])
    nightlies = [version for version in marks if "dev" in version]
    return FakeExecutor(
        lambda each: marks[each.cell.packages["torch"]], torch=torch, nightlies=nightlies, **more
    )


def job(torch=None, script=SCRIPT, failure=None, python=None, packages=None, **matrix):
    environment = ReportedEnvironment(torch=torch, python=python, packages=packages or {})
    return Job(snippet=script, environment=environment, failure=failure, matrix=Matrix(**matrix))


def triage(executor, *arguments, **keywords):
    return investigate(job(*arguments, **keywords), executor, lambda progress: None)
