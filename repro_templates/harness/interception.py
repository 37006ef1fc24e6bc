"""Stands between the script and torch.compile: applies the override and hands calls to the recorder."""

from __future__ import annotations

import functools
import re
import sys
from typing import Any, Callable

from repro_templates.harness.overrides import apply_settings, limit_subsystem
from repro_templates.harness.recorder import Recorder
from repro_templates.harness.request import NAME_LENGTH, Json, Request

OPTIMIZE_NAMES = {"fullgraph": "nopython"}
OPERATORS = "an operator's own"
ASKS_FOR_COMPILING = re.compile(r"^[^#\n]*(\bcompile\b|\boptimize\b|export)", re.MULTILINE)


class Interceptor:
    def __init__(self, request: Request, recorder: Recorder | None) -> None:
        self.request = request
        self.recorder = recorder
        self.backends: set[str] = set()
        self.fullgraph = False
        self.cudagraphs = False
        self.applications: list[str] = []
        self.refusal: Exception | None = None

    def summary(self) -> Json:
        return {
            "backends": sorted(self.backends)[:10],
            "fullgraph": self.fullgraph,
            "cudagraphs": self.cudagraphs,
            "applications": self.applications,
        }

    def intercept_compile(self, torch: Any) -> None:
        original = torch.compile

        @functools.wraps(original)
        def compile_(model: Any = None, **options: Any) -> Any:
            if self._inside_a_call():
                return original(model, **options)
            if _called_by_torch():
                return self._for_an_operator(original, options, model)
            options.update(self.request.arguments)
            if "backend" in self.request.arguments:
                # These are Inductor's, and other backends refuse them.
                options.pop("mode", None)
                options.pop("options", None)
            decorate = self._decorator(functools.partial(self._noting_refusal, original, options), options)
            return decorate if model is None else decorate(model)

        torch.compile = compile_

    def intercept_optimize(self, dynamo: Any) -> None:
        original = dynamo.optimize

        @functools.wraps(original)
        def optimize(backend: Any = "inductor", **options: Any) -> Any:
            if _called_by_torch():
                return original(backend, **options)
            options["backend"] = backend
            options.update({OPTIMIZE_NAMES.get(k, k): v for k, v in self.request.arguments.items()})
            return self._decorator(lambda target: original(**options)(target), options)

        dynamo.optimize = optimize

    def _for_an_operator(self, compile_: Callable[..., Any], options: Json, target: Any) -> Any:
        """torch.cond and its like compile unasked. Where nothing else compiles, that is what is on trial."""
        in_call = self.recorder is not None and self.recorder.in_call
        if (
            target is None
            or in_call
            or self.backends - {OPERATORS}
            or ASKS_FOR_COMPILING.search(self.request.source)
        ):
            return compile_(target, **options)
        if self.request.arguments and self.recorder and self.recorder.compiling:
            self.refusal = TypeError("the script has no torch.compile to take other arguments")
            raise self.refusal
        return self._decorator(lambda target: compile_(target, **options), {"backend": OPERATORS})(target)

    def _noting_refusal(self, compile_: Callable[..., Any], options: Json, target: Any) -> Any:
        try:
            return compile_(target, **options)
        except Exception as error:
            if _accepts(compile_, {}) and not _accepts(compile_, options):
                self.refusal = error
            raise

    def _inside_a_call(self) -> bool:
        # Dynamo may be tracing this very code, and must find torch's own function.
        return self.recorder is not None and self.recorder.compiling and self.recorder.in_call

    def _decorator(self, compile_: Callable[[Any], Any], options: Json) -> Callable[[Any], Any]:
        backend = options.get("backend") or "inductor"
        self.backends.add(backend[:NAME_LENGTH] if isinstance(backend, str) else "custom")
        self.fullgraph |= bool(options.get("fullgraph") or options.get("nopython"))
        self.cudagraphs |= options.get("mode") in ("reduce-overhead", "max-autotune")

        def decorate(target: Any) -> Any:
            if self.recorder is None:
                return target
            if self.recorder.compiling:
                apply_settings(self.request.settings)
                if self.request.subsystem:
                    limit_subsystem(self.request.subsystem, self.request.keep, self.applications)
                return _recorded(self.recorder, target, compile_(target))
            return _recorded(self.recorder, target, _uncompiled(target))

        return decorate


def _accepts(compile_: Callable[..., Any], options: Json) -> bool:
    try:
        compile_(lambda: None, **options)
    except Exception:
        return False
    return True


def _called_by_torch() -> bool:
    # torch.cond, flex_attention and torch.compile itself compile for their own ends.
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.partition(".")[0] == "torch" and caller != "torch.nn.modules.module"


def _uncompiled(target: Any) -> Any:
    """What torch.compile would return, in shape, so that `_orig_mod` and the like still work."""
    import torch._dynamo

    if not isinstance(target, torch.nn.Module):
        return target
    shell = torch._dynamo.eval_frame.optimize("eager")(target)
    vars(shell)["forward"] = target.__call__
    return shell


def _recorded(recorder: Recorder, target: Any, compiled: Any) -> Any:
    import torch

    if isinstance(compiled, type):
        compiled.__call__ = recorder.watch(compiled.__call__, None)  # type: ignore[method-assign]
        return compiled
    if isinstance(compiled, torch.nn.Module) and compiled is not target:
        vars(compiled)["forward"] = recorder.watch(compiled.forward, target)
        return compiled
    if isinstance(compiled, torch.nn.Module):
        return compiled
    return recorder.watch(compiled, getattr(target, "__self__", None))
