"""Stands between the script and torch.compile: applies the override and hands calls to the recorder."""

from __future__ import annotations

import functools
import re
import sys
from typing import Any, Callable

from repro_templates.harness.controls import backward_fails, has_a_fixed_dimension
from repro_templates.harness.patching import limit_subsystem
from repro_templates.harness.recorder import Recorder
from repro_templates.harness.request import (
    EXPORTS_OWN,
    INDUCTORS_OWN,
    NAME_LENGTH,
    OPTIMIZE_NAMES,
    Json,
    Request,
    settings_code,
)

FALLBACK_RANDOM = "torch._inductor.config.fallback_random"
OPERATORS = "an operator's own"
# These hand the script's own request on to torch.compile.
# A script that first asks whether there is an `_orig_mod` needs none when nothing is compiled.
USES_THE_WRAPPED = re.compile(r"""(?s)\A(?!.*attr\([^()]*["']_orig_mod["']).*_orig_mod""")
PASSING_ON = ("torch.nn.modules.module", "torch.compiler")


class Interceptor:
    def __init__(self, request: Request, recorder: Recorder | None, *, fallback_random: bool) -> None:
        self.request = request
        self.settings = {**request.settings, **({FALLBACK_RANDOM: True} if fallback_random else {})}
        self.recorder = recorder
        self.backends: set[str] = set()
        self.fullgraph = False
        self.dynamic = False
        self.cudagraphs = False
        self.autotunes = False
        self.forced = False
        self.mode = ""
        self.fails_in_control = False
        self.operators = False
        self.applications: list[str] = []
        self.refusal: Exception | None = None

    def summary(self) -> Json:
        return {
            "backends": sorted(self.backends)[:10],
            "fullgraph": self.fullgraph,
            "dynamic": self.dynamic,
            "cudagraphs": self.cudagraphs,
            "autotunes": self.autotunes,
            "forced": self.forced,
            "fails_in_control": self.fails_in_control,
            "operators": self.operators,
            "applications": self.applications,
        }

    def join(self, summary: Json) -> None:
        """Adds what a rank has compiled."""
        self.backends.update(summary["backends"])
        for name in ("fullgraph", "dynamic", "cudagraphs", "autotunes", "forced", "operators"):
            setattr(self, name, getattr(self, name) or summary[name])
        self.applications[:] = max(self.applications, summary["applications"], key=len)

    def begin(self, backend: str) -> None:
        """Notes a use of the compiler, and applies the override's settings before it."""
        self.backends.add(backend)
        if self.recorder and self.recorder.compiling:
            exec(settings_code(self.settings), {})
            if self.request.subsystem:
                limit_subsystem(self.request.subsystem, self.request.keep, self.applications)

    def intercept_compile(self, torch: Any) -> None:
        original = torch.compile

        @functools.wraps(original)
        def compile_(model: Any = None, **options: Any) -> Any:
            if self._inside_a_call():
                return original(model, **options)
            if _called_by_torch():
                return self._for_an_operator(original, options, model)
            options = self._overridden(options, self.request.arguments)
            decorate = self._decorator(functools.partial(self._noting_refusal, original, options), options)
            return decorate if model is None else decorate(model)

        torch.compile = compile_

    def intercept_optimize(self, dynamo: Any) -> None:
        original = dynamo.optimize

        @functools.wraps(original)
        def optimize(backend: Any = "inductor", **options: Any) -> Any:
            if _called_by_torch():
                return original(backend, **options)
            arguments = {
                OPTIMIZE_NAMES.get(name, name): value for name, value in self.request.arguments.items()
            }
            options = self._overridden({**options, "backend": backend}, arguments)
            return self._decorator(lambda target: original(**options)(target), options)

        dynamo.optimize = optimize

    def _overridden(self, options: Json, arguments: Json) -> Json:
        """The runner writes the arguments into the script, which doesn't reach a library's own calls."""
        changed = {**options, **{name: value for name, value in arguments.items() if name not in EXPORTS_OWN}}
        if arguments.get("backend", "inductor") != "inductor":
            changed = {name: value for name, value in changed.items() if name not in INDUCTORS_OWN}
        self.forced |= changed != options
        return changed

    def _for_an_operator(self, compile_: Callable[..., Any], options: Json, target: Any) -> Any:
        """torch.cond and its like compile unasked. Where nothing else compiles, that is what is on trial."""
        in_call = self.recorder is not None and self.recorder.in_call
        self.operators |= not in_call
        if target is None or in_call or not self.request.operators_on_trial or self.backends - {OPERATORS}:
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
        name = backend[:NAME_LENGTH] if isinstance(backend, str) else "custom"
        self.backends.add(name)
        self.fullgraph |= bool(options.get("fullgraph") or options.get("nopython"))
        self.dynamic |= options.get("dynamic") is True
        self.cudagraphs |= options.get("mode") in ("reduce-overhead", "max-autotune")
        self.autotunes |= str(options.get("mode")).startswith("max-autotune")

        def decorate(target: Any) -> Any:
            if self.recorder is None:
                if USES_THE_WRAPPED.search(self.request.source) and isinstance(
                    target, sys.modules["torch"].nn.Module
                ):
                    vars(target)["_orig_mod"] = target  # not by setattr, which would make it its own child
                return target
            self.begin(name)
            self.recorder.has_unguarded_functions |= "guard_filter_fn" in (options.get("options") or ())
            if self.recorder.compiling:
                return _recorded(self.recorder, target, compile_(target))
            return _recorded(self.recorder, target, _uncompiled(target, self._in_eager(target, compile_)))

        return decorate

    def control_if_asked(self, function: Any, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> None:
        """In the `resized` or the `differentiated` run, make the control at its call, and end the script."""
        if not self.recorder or self.recorder.current_call != self.request.control_call:
            return
        if self.mode == "resized":
            self.fails_in_control = has_a_fixed_dimension(function, args, kwargs, dynamic_shapes)
            raise SystemExit
        if self.mode == "differentiated":
            self.fails_in_control = backward_fails(function, args, kwargs, self.request.script)
            raise SystemExit

    def _in_eager(self, target: Any, compile_: Callable[[Any], Any]) -> Any:
        """Return what an uncompiled run calls. A control run does something else at one call."""
        recorder, retraced = self.recorder, self.request.control_call
        if not recorder or retraced is None or isinstance(target, type):
            return target

        def call(*args: Any, **kwargs: Any) -> Any:
            self.control_if_asked(target, args, kwargs)
            is_retraced = recorder.current_call == retraced and recorder.has_unguarded_functions
            return (compile_(target) if is_retraced else target)(*args, **kwargs)

        return call


def _accepts(compile_: Callable[..., Any], options: Json) -> bool:
    try:
        compile_(lambda: None, **options)
    except Exception:
        return False
    return True


def _called_by_torch() -> bool:
    # torch.cond, flex_attention and torch.compile itself compile for their own ends.
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.partition(".")[0] == "torch" and caller not in PASSING_ON


def _uncompiled(target: Any, call: Any) -> Any:
    """What torch.compile would return, in shape, so that `_orig_mod` and the like still work."""
    import torch._dynamo

    if not isinstance(target, torch.nn.Module):
        return call
    shell = torch._dynamo.eval_frame.optimize("eager")(target)
    vars(shell)["forward"] = call.__call__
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
    return recorder.watch(compiled, target)
