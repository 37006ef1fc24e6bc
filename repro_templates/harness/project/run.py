"""Runs a project's test once, compiled, applying the override in each process that the test starts."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repro_templates.harness import recording
from repro_templates.harness.errors import headline
from repro_templates.harness.importing import when_imported
from repro_templates.harness.patching import overlay_sources, swap_definitions
from repro_templates.harness.project.checkout import enter
from repro_templates.harness.project.survey import error_line
from repro_templates.harness.recording import before_calls
from repro_templates.harness.request import FOLLOWED_RUN, Json, Request, project_root
from repro_templates.harness.script import Mode, ScriptRun

if TYPE_CHECKING:
    from repro_templates.harness.project.plugin import Result


class CommandFailedError(Exception):
    """The test failed without raising an exception that says why."""


class _NoValues:
    """A snapshotter that copies nothing, because a test checks its own values."""

    current = None

    def __init__(self) -> None:
        self.calls: list[Any] = []

    def finish(self) -> list[Any]:
        return []

    def before(self, *_: object) -> None:
        pass

    after = raised = after_backward = before


class ProjectRun(ScriptRun):
    def __init__(
        self, request: Request, mode: Mode, folder: Path, *, same_random_stream: bool = True
    ) -> None:
        super().__init__(request, mode, folder, same_random_stream=same_random_stream)
        self.facts: Json = {}  # facts about the test as a whole: skipped, not found or unbuilt

    def run(self) -> Json:
        enter(self.request.project)
        (self.folder / "request.json").write_text(json.dumps(dataclasses.asdict(self.request)))
        os.environ[FOLLOWED_RUN] = str(self.folder)
        run = super().run()
        return {**run, **self._with_children(run.get("error")), "test": self.facts}

    def _prepare(self) -> None:
        super()._prepare()
        recording.watch_run(self.folder, is_recorded=lambda: False)  # mark any tracing, recorded or not

        def note_export(*_: object) -> None:
            if not self.recorder.in_call:
                self.interceptor.begin("export")

        when_imported("torch.export", lambda export: before_calls(export, "export", note_export))

    def _snapshotter(self) -> Any:
        return _NoValues()

    def _run_as_main(self) -> None:
        try:
            self._run_test()
        except Exception as error:
            self.facts["unbuilt"] = _unbuilt_extension(error, self.request.project)
            raise

    def _run_test(self) -> None:
        project = self.request.project
        if project["pytest"]:
            self._run_pytest([*project["pytest"], *project["options"]])
        elif project["script"]:
            sys.path.insert(0, str(Path(self.request.script).parent))
            self._run_script(project["script"])
        elif status := subprocess.call(project["command"]):
            raise CommandFailedError(f"{project['command'][0]} exits with status {status}")

    def _run_script(self, arguments: list[str]) -> None:
        """Run the test's file from the checkout, which may be at another commit than the request's source."""
        main = sys.modules["__main__"]
        main.__file__, sys.argv = self.request.script, arguments
        code = compile(Path(self.request.script).read_bytes(), self.request.script, "exec", dont_inherit=True)
        exec(code, vars(main))

    def _run_pytest(self, arguments: list[str]) -> None:
        from repro_templates.harness.project.plugin import Watcher

        results: list[Result] = []
        Watcher(results.append).run(arguments)
        for result in results:
            if result.outcome == "failed":
                raise result.error or CommandFailedError(result.reason)
        if not results:
            self.facts["not_found"] = True
        elif all(result.outcome == "skipped" for result in results):
            self.facts["skipped"] = headline(results[0].reason) or "skipped"

    def _with_children(self, own_error: Json | None) -> Json:
        """Merge in the reports of the test's child interpreters. Prefer the error of the first to fail."""
        reports = [json.loads(path.read_bytes()) for path in self.folder.glob("*.child")]
        errors: list[Json] = []
        for report in sorted(reports, key=lambda report: report["ended_at"]):
            self.interceptor.join(report)
            errors += filter(None, [self.recorder.join(report, [], report["error"])])
        summary = {**self.recorder.summary(), **self.interceptor.summary()}
        # Keep the test's own error if it came from the compiler, as a test may expect a child to fail.
        is_explained = own_error and own_error["stage"] == "script" and errors
        return {**summary, "error": errors[0]} if is_explained else summary

    def report_at_exit(self) -> None:
        """Record what this child process compiles, and write its report when it exits or fails."""
        self._prepare()
        failure: Json = {"error": None}
        usual = sys.excepthook

        def keep(kind: type[BaseException], error: BaseException, frames: Any) -> None:
            failure.update(error=self.recorder.describe(error), ended_at=time.monotonic())
            report()  # a launcher kills the other ranks as soon as one has failed
            usual(kind, error, frames)

        def report() -> None:
            recorded = {**self.recorder.summary(), **self.interceptor.summary()}
            draft = self.folder / f"{os.getpid()}.draft"
            draft.write_text(json.dumps({**recorded, "ended_at": time.monotonic(), **failure}))
            draft.rename(draft.with_suffix(".child"))

        sys.excepthook = keep
        atexit.register(report)


def observation_of(run: Json, request: Request) -> Json:
    facts = run.pop("test", {})
    changes = request.arguments, request.settings, request.subsystem, request.swaps, request.sources
    facts["is_changed"] = any(changes) or request.project["is_edited"]
    if facts.get("not_found"):
        facts["not_found"] = error_line(run) or "no tests ran"
    else:
        facts["not_found"] = None
    return {"coverage": run.pop("coverage", {}), "compiled": run, "test": facts}


def _unbuilt_extension(error: BaseException, project: Json) -> str | None:
    """Return the name of the project's compiled extension whose import caused the error, if there is one."""
    cause = error.__cause__ or error.__context__  # many projects raise their own error from the ImportError
    failed = next((each for each in (error, cause) if isinstance(each, ImportError) and each.name), None)
    if failed is None or project["extensions"] is None:
        return None
    module, member = failed.name or "", re.match(r"cannot import name '(\w+)'", str(failed))
    if member and failed.path:  # the package exists, but lacks the imported name
        module = f"{module}.{member[1]}"
        if not (member[1].startswith("_") and failed.path.endswith("__init__.py")):
            return module if module in project["extensions"] else None
    top = module.partition(".")[0]
    is_its_own = any((project_root() / folder / top).is_dir() for folder in project["package_folders"])
    return headline(module) if is_its_own or module in project["extensions"] else None


def follow_child(folder: Path) -> None:
    """Apply the override and start recording in an interpreter that a test launched, such as a rank."""
    request = Request(**json.loads((folder / "request.json").read_bytes()))
    overlay_sources(request.sources)
    swap_definitions(request.swaps)
    ProjectRun(request, "compiled", folder).report_at_exit()
