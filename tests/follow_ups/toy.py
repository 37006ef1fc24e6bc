"""A torch of a few lines, whose tensors are numbers, so that a search of many trials takes no time."""

import argparse
import builtins
import sys
import traceback
from itertools import takewhile
from types import SimpleNamespace

from repro_templates.harness import literals
from testkit.fake_executor import FakeExecutor, error, failing, passing, releases
from workers.schema.observation import Observation, Run

FILE = "<toy script>"


class Unsupported(Exception):  # noqa: N818
    pass


def executor(**refusals):
    """Return an executor. With `v2_5=lambda x: x > 1`, torch 2.5.0 fails on `torch.odd(x)` if x > 1."""
    versions = {f"{name[1:].replace('_', '.')}.0": refuses for name, refuses in refusals.items()}

    def behave(experiment):
        script = experiment.script
        printed = []
        raised, in_eager = _run(script, lambda x: False, printed)
        if raised:
            return Observation(eager=Run(ended="raised", error=_described(raised, "script")))
        if experiment.covers:
            return Observation(eager=Run(ended="finished", output="\n".join(map(str, printed))))
        raised, calls = _run(script, versions[experiment.cell.packages["torch"]], [])
        seen = failing(_described(raised, "dynamo", call=calls - 1)) if raised else passing(calls=calls)
        return seen.model_copy(update={"eager": Run(ended="finished", calls=in_eager)})

    return FakeExecutor(behave, torch=releases(list(versions)))


def _run(script, refuses, printed):
    state = SimpleNamespace(calls=0, depth=0)

    def compile_(function, **options):
        def call(*arguments):
            state.calls, state.depth = state.calls + 1, state.depth + 1
            result = function(*arguments)
            state.depth -= 1
            return result

        return call

    def odd(x):
        if state.depth and (words := refuses(x)):
            raise Unsupported("cannot trace this" if words is True else words)
        return x + 1

    def sequential(*layers):
        return lambda x: sequential(*layers[1:])(layers[0](x)) if layers else x

    torch = SimpleNamespace(compile=compile_, odd=odd, Sequential=sequential, manual_seed=lambda seed: None)
    torch._dynamo = SimpleNamespace(reset=lambda: None)
    # The script gets a `sys` of its own, so that it can't read or change pytest's arguments.
    system = SimpleNamespace(argv=["repro.py"], exit=sys.exit)

    class Parser(argparse.ArgumentParser):
        def parse_args(self, args=None):
            return super().parse_args(system.argv[1:] if args is None else args)

    def imported(name, *details):
        modules = {"sys": system, "argparse": SimpleNamespace(ArgumentParser=Parser)}
        return (modules | {literals.__name__: literals}).get(name, torch)

    names = vars(builtins) | {"__import__": imported, "print": lambda *words: printed.extend(words)}
    try:
        exec(compile(script, FILE, "exec"), {"__builtins__": names, "__name__": "__main__"})
    except SystemExit:
        pass
    except Exception as raised:
        return raised, state.calls
    return None, state.calls


def _described(raised, stage, **more):
    lines = [frame.lineno for frame in traceback.extract_tb(raised.__traceback__) if frame.filename == FILE]
    frames = traceback.extract_tb(raised.__traceback__)
    outside = takewhile(lambda frame: frame.name != "call", frames)
    calling = [frame.lineno for frame in outside if frame.filename == FILE]
    place = {"script_line": lines[0], "user_line": lines[-1], "calling_line": calling[-1]}
    return error(stage=stage, chain=[type(raised).__name__], message=str(raised), **place, **more)
