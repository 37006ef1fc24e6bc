"""Patches torch.compile, so that it applies the trial's override and each compiled call is recorded."""

from __future__ import annotations

import functools
import re
import sys
from typing import Any, Callable

from repro_templates.harness.controls import backward_fails, drops_guards, has_a_fixed_dimension
from repro_templates.harness.patching import limit_subsystem
from repro_templates.harness.recorder import Recorder
from repro_templates.harness.request import (
    EXPORT_ONLY,
    INDUCTOR_ONLY,
    NAME_LENGTH,
    OPTIMIZE_NAMES,
    Json,
    Request,
    settings_code,
)

FALLBACK_RANDOM = "torch._inductor.config.fallback_random"
OPERATORS = "an operator's own"  # the backend that is reported when torch.cond or the like compiles itself
# Matches a script that uses `_orig_mod` without first checking for it with hasattr or getattr.
NEEDS_ORIG_MOD = re.compile(r"""(?s)\A(?!.*attr\([^()]*["']_orig_mod["']).*_orig_mod""")
# These modules of torch call torch.compile on the script's behalf, as `Module.compile` does.
FORWARDING_MODULES = ("torch.nn.modules.module", "torch.compiler")


class Interceptor:
    """The replacement for torch.compile and `optimize`. With no recorder, they return their argument."""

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
        """Merge in the `summary` of a child process."""
        self.backends.update(summary["backends"])
        for name in ("fullgraph", "dynamic", "cudagraphs", "autotunes", "forced", "operators"):
            setattr(self, name, getattr(self, name) or summary[name])
        self.applications[:] = max(self.applications, summary["applications"], key=len)

    def begin(self, backend: str) -> None:
        """Record that the script is about to use this backend, and apply the override's settings."""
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
        """Return a call's options with the override's arguments, and set `forced` if that changes them.

        Editing the script is not enough, because it can't reach the calls in libraries.
        """
        changed = {**options, **{name: value for name, value in arguments.items() if name not in EXPORT_ONLY}}
        if arguments.get("backend", "inductor") != "inductor":
            changed = {name: value for name, value in changed.items() if name not in INDUCTOR_ONLY}
        self.forced |= changed != options
        return changed

    def _for_an_operator(self, compile_: Callable[..., Any], options: Json, target: Any) -> Any:
        """Handle torch's own call of torch.compile, as in torch.cond.

        Record it only with `operators_on_trial`, outside a compiled call, and if nothing else compiles.
        """
        in_call = self.recorder is not None and self.recorder.in_call
        self.operators |= not in_call
        if target is None or in_call or not self.request.operators_on_trial or self.backends - {OPERATORS}:
            return compile_(target, **options)
        if self.request.arguments and self.recorder and self.recorder.compiling:
            self.refusal = TypeError("the script has no torch.compile to take other arguments")
            raise self.refusal
        return self._decorator(lambda target: compile_(target, **options), {"backend": OPERATORS})(target)

    def _noting_refusal(self, compile_: Callable[..., Any], options: Json, target: Any) -> Any:
        """Call torch.compile, and remember its error if that rejects the options themselves."""
        try:
            return compile_(target, **options)
        except Exception as error:
            if _accepts(compile_, {}) and not _accepts(compile_, options):
                self.refusal = error
            raise

    def _inside_a_call(self) -> bool:
        # Dynamo may be tracing this very code, and then it must find torch's own function.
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
                needs_orig_mod = NEEDS_ORIG_MOD.search(self.request.source)
                if needs_orig_mod and isinstance(target, sys.modules["torch"].nn.Module):
                    vars(target)["_orig_mod"] = target  # not by setattr, which would make it its own child
                return target
            self.begin(name)
            self.recorder.has_unguarded_functions |= drops_guards(options.get("options") or {})
            if self.recorder.compiling:
                return _recorded(self.recorder, target, compile_(target))
            return _recorded(self.recorder, target, _uncompiled(target, self._in_eager(target, compile_)))

        return decorate

    def control_if_asked(self, function: Any, args: Any, kwargs: Any, dynamic_shapes: Any = None) -> None:
        """In a `resized` or `differentiated` run, do the experiment at the chosen call and end the script."""
        if not self.recorder or self.recorder.current_call != self.request.control_call:
            return
        if self.mode == "resized":
            self.fails_in_control = has_a_fixed_dimension(function, args, kwargs, dynamic_shapes)
            raise SystemExit
        if self.mode == "differentiated":
            self.fails_in_control = backward_fails(function, args, kwargs, self.request.script)
            raise SystemExit

    def _in_eager(self, target: Any, compile_: Callable[[Any], Any]) -> Any:
        """Return what an uncompiled run calls: the target, or in a control run a wrapper around it."""
        recorder, control_call = self.recorder, self.request.control_call
        if not recorder or control_call is None or isinstance(target, type):
            return target

        def call(*args: Any, **kwargs: Any) -> Any:
            self.control_if_asked(target, args, kwargs)
            is_retraced = recorder.current_call == control_call and recorder.has_unguarded_functions
            return (compile_(target) if is_retraced else target)(*args, **kwargs)

        return call


def _accepts(compile_: Callable[..., Any], options: Json) -> bool:
    try:
        compile_(lambda: None, **options)
    except Exception:
        return False
    return True


def _called_by_torch() -> bool:
    # torch.cond, flex_attention and torch.compile itself call the compiler internally.
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    return caller.partition(".")[0] == "torch" and caller not in FORWARDING_MODULES


def _uncompiled(target: Any, call: Any) -> Any:
    """Return `call`. For a module, wrap it in an OptimizedModule, so that `_orig_mod` still works."""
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
