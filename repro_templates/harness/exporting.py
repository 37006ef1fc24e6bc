"""Intercepts the compiler's entry points other than torch.compile, such as export, AOTInductor and ONNX.

Most have two steps: they trace a program, and the script then calls it. Where a compiled run traces, an eager
run calls the model on copies of the inputs and gets an `EagerProgram`. So both runs make the same calls.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import io
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from repro_templates.harness.controls import Retrace, copy_of_inputs, differ_in_shapes_only
from repro_templates.harness.importing import when_imported
from repro_templates.harness.recording import note_unrecorded

if TYPE_CHECKING:
    from repro_templates.harness.interception import Interceptor
    from repro_templates.harness.recorder import Recorder

Function = Callable[..., Any]
# These modules are patched only if the script contains the given word.
REQUIRED_WORDS = {
    "torch._dynamo": "dynamo",
    "torch.onnx": "onnx",
    "torch._dynamo.compiled_autograd": "compiled_autograd",
}


class ExportResult(NamedTuple):
    graph_module: Any
    guards: Any


class Exporters:
    """An adapter for each entry point. Each takes torch's original function, then the script's arguments."""

    def __init__(self, interceptor: Interceptor, recorder: Recorder) -> None:
        self.interceptor, self.recorder = interceptor, recorder
        self.backend = interceptor.request.arguments.get("backend", "inductor")
        self.packages: dict[str, Any] = {}  # by path: what runs in place of an AOTInductor package
        self.saved: dict[bytes, EagerProgram] = {}

    def install(self) -> None:
        for module, name, adapter in (
            ("torch.export", "export", self.export),
            ("torch.export", "export_for_training", self.export),
            ("torch.export", "save", self.save),
            ("torch.export", "load", self.load_saved),
            ("torch.export.exported_program", "ExportedProgram.module", self.module),
            ("torch.export.exported_program", "ExportedProgram.run_decompositions", self.decompose),
            ("torch._inductor", "aoti_compile_and_package", self.package),
            ("torch._inductor", "aoti_load_package", self.load),
            ("torch._export", "aot_compile", self.export_and_package),
            ("torch._export", "aot_load", self.load),
            ("torch.fx.experimental.proxy_tensor", "make_fx", self.make_fx),
            ("functorch.compile", "aot_function", self.aot_function),
            ("torch._functorch.aot_autograd", "aot_function", self.aot_function),
            ("torch._dynamo", "export", self.dynamo_export),
            ("torch._dynamo", "explain", self.explain),
            ("torch.onnx", "export", self.onnx_export),
            ("torch.onnx", "dynamo_export", self.onnx_dynamo_export),
            ("torch._dynamo.compiled_autograd", "enable", self.compiled_autograd),
            ("torch._dynamo.compiled_autograd", "_enable", self.compiled_autograd),
        ):
            # Dynamo recognises some of these by identity, so patch only those that the script mentions.
            words = name.rpartition(".")[2], REQUIRED_WORDS.get(module, "")
            if all(word in self.interceptor.request.source for word in words):
                when_imported(module, functools.partial(self._replace, name, adapter))

    def _replace(self, dotted: str, adapter: Function, module: Any) -> None:
        owner, _, name = dotted.rpartition(".")
        holder = getattr(module, owner) if owner else module
        original = getattr(holder, name, None)
        if original is None:  # not in this release
            return

        @functools.wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            if self.recorder.in_call or sys._getframe(1).f_globals.get("__name__") != "__main__":
                return original(*args, **kwargs)
            return adapter(original, *args, **kwargs)

        setattr(holder, name, replaced)

    def export(self, original: Function, *given: Any, **options: Any) -> Any:
        export, retrace = functools.partial(original, *given, **options), _retracer(original, given, options)
        model, args, kwargs = _example(given, options)
        self.interceptor.control_if_asked(model, args, kwargs or {}, options.get("dynamic_shapes"))
        return self._trace("export", export, model, args, kwargs, retrace)

    def save(self, original: Function, program: Any, file: Any, *given: Any, **options: Any) -> Any:
        """Adapt torch.export.save. An eager run has no real program, so it writes a token that names it."""
        if not isinstance(program, EagerProgram):
            return original(program, file, *given, **options)

        def retrace(args: Any, kwargs: Any) -> Any:
            # Save and load again, or a bug in serialization would be mistaken for a stale trace.
            buffer = io.BytesIO()
            original(program._retrace(args, kwargs), buffer)
            buffer.seek(0)
            return sys.modules["torch"].export.load(buffer)

        token = f"eager program {len(self.saved)}".encode()
        self.saved[token] = copy.copy(program)
        self.saved[token]._retrace = retrace
        return file.write(token) if hasattr(file, "write") else Path(file).write_bytes(token)

    def load_saved(self, original: Function, file: Any, *given: Any, **options: Any) -> Any:
        if not self.saved:
            return original(file, *given, **options)
        if hasattr(file, "seek"):
            file.seek(0)  # torch reads an archive from its end, wherever the position is
        return self.saved[file.read() if hasattr(file, "read") else Path(file).read_bytes()]

    def make_fx(self, original: Function, function: Any, *given: Any, **options: Any) -> Any:
        tracer = original(function, *given, **options)

        def trace(*args: Any) -> Any:
            first_trace = functools.partial(tracer, *args)
            traced = self._trace("make_fx", first_trace, function, args, {}, lambda args, _: tracer(*args))
            return traced if isinstance(traced, EagerProgram) else self.watched(traced)

        return trace

    def aot_function(self, original: Function, function: Any, *given: Any, **options: Any) -> Any:
        self.interceptor.begin("aot_function")
        if self.recorder.compiling:
            function = original(function, *given, **options)
            self.recorder.graphs += 1  # Dynamo's counter doesn't see it
        return self.watched(function)

    def dynamo_export(self, original: Function, function: Any, *inputs: Any, **options: Any) -> Any:
        """Adapt torch._dynamo.export, which in older releases takes the inputs in the same call."""

        def trace(*args: Any, **kwargs: Any) -> Any:
            traced = self._trace("export", lambda: export(args, kwargs), function, args, kwargs)
            if isinstance(traced, EagerProgram):
                program = EagerProgram(self, function, lambda: graph_for(args, kwargs), graph_for)
                return ExportResult(program, set())
            return ExportResult(self.watched(traced[0]), traced[1])

        def export(args: Any, kwargs: Any) -> Any:
            if inputs:
                return original(function, *args, **options)
            return original(function, **options)(*args, **kwargs)

        def graph_for(args: Any, kwargs: Any) -> Any:
            return export(args, kwargs)[0]

        return trace(*inputs) if inputs else trace

    def explain(self, original: Function, function: Any, *inputs: Any, **options: Any) -> Any:
        # `explain` recompiles the function under torch.compile, so take off our recording wrapper.
        inner = function
        if hasattr(function, "get_compiler_config"):
            inner = getattr(function, "__wrapped__", function)

        def trace(*args: Any, **kwargs: Any) -> Any:
            def explain() -> Any:
                return original(inner, *inputs, **options) if inputs else original(inner)(*args, **kwargs)

            return self._trace("eager", explain, function, args, kwargs)

        return trace(*inputs, **options) if inputs else trace

    def onnx_export(self, original: Function, *given: Any, **options: Any) -> Any:
        dynamo = inspect.signature(original).parameters.get("dynamo")
        if not options.get("dynamo", dynamo and dynamo.default):  # TorchScript's exporter
            return original(*given, **options)
        model, args, _ = _example(
            given[:2], {**options, "mod": options.get("model")} if not given else options
        )
        args = tuple(args) if isinstance(args, (tuple, list)) else (args,)
        runnable = model.module() if hasattr(model, "graph_signature") else model
        export = functools.partial(original, *given, **options)
        return self._trace("onnx", export, runnable, args, options.get("kwargs"))

    def onnx_dynamo_export(self, original: Function, model: Any, *args: Any, **options: Any) -> Any:
        kwargs = {name: value for name, value in options.items() if name != "export_options"}
        return self._trace("onnx", functools.partial(original, model, *args, **options), model, args, kwargs)

    @contextlib.contextmanager
    def compiled_autograd(self, original: Function, *given: Any, **options: Any) -> Iterator[None]:
        """Adapt compiled autograd: record each backward pass as a call whose results are the gradients."""
        if not hasattr(sys.modules["torch"].autograd, "_engine_run_backward"):  # before 2.3
            note_unrecorded()
        self.interceptor.begin("compiled autograd")
        self.recorder.ensure_started()
        self.recorder.compiles_backward = True
        try:
            with original(*given, **options) if self.recorder.compiling else contextlib.nullcontext():
                yield
        finally:
            self.recorder.compiles_backward = False

    def module(self, original: Function, *given: Any, **options: Any) -> Any:
        return self.watched(original(*given, **options))

    def decompose(self, original: Function, *given: Any, **options: Any) -> Any:
        return self.recorder.record_export(functools.partial(original, *given, **options))

    def package(self, original: Function, program: Any, *given: Any, **options: Any) -> Any:
        path = options.get("package_path") or f"package-{len(self.packages)}.pt2"

        def retrace(args: Any, kwargs: Any) -> Any:
            return original(program._retrace(args, kwargs), *given, **options)

        compile_ = functools.partial(original, program, *given, **options)
        return self._package(compile_, lambda: program, path, retrace)

    def export_and_package(self, original: Function, *given: Any, **options: Any) -> Any:
        example, shapes = _example(given, options), options.get("dynamic_shapes")
        export = functools.partial(sys.modules["torch"].export.export, *example, dynamic_shapes=shapes)
        program = (
            export if self.recorder.compiling else functools.partial(self._eager_program, export, *example)
        )
        path, compile_ = f"package-{len(self.packages)}.so", functools.partial(original, *given, **options)
        return self._package(compile_, program, path, _retracer(original, given, options))

    def load(self, original: Function, path: Any, *given: Any, **options: Any) -> Any:
        if str(path) not in self.packages:
            return self.watched(original(path, *given, **options))
        module, package = self.packages[str(path)]
        return self.watched(module.__call__, lambda *inputs: original(package(*inputs), *given, **options))

    def watched(self, runnable: Any, retrace: Retrace | None = None) -> Any:
        """Wrap a traced program, or patch a module in place, so that its calls' values are recorded.

        State and aliasing aren't compared, because such a program drops them by design.
        """
        is_a_module = isinstance(runnable, sys.modules["torch"].nn.Module)
        call = runnable._call_impl if is_a_module else runnable
        if retrace and not self.recorder.compiling:
            call = self._in_eager(call, retrace)
        watched = self.recorder.watch(call, None, values_only=True)
        if not is_a_module:
            return watched
        # Use the hook of Module.compile, because copies and pickles of the module leave it out.
        runnable._compiled_call_impl = watched
        return runnable

    def _in_eager(self, model: Function, retrace: Retrace) -> Function:
        """Wrap the model for an eager run. A `retraced` run traces it again for the one call under test."""

        def call(*args: Any, **kwargs: Any) -> Any:
            number = self.recorder.current_call
            self.recorder.unguarded_calls.append(number)
            if number != self.interceptor.request.control_call:
                return model(*args, **kwargs)
            with sys.modules["torch"].random.fork_rng(devices=[]):
                program = retrace(*copy_of_inputs(args, kwargs))
            return program(*args, **kwargs)

        return call

    def _trace(
        self, name: str, trace: Function, model: Any, args: Any, kwargs: Any, retrace: Retrace | None = None
    ) -> Any:
        """Run `trace` in a compiled run. In an eager run, return an `EagerProgram` in its place."""
        self.interceptor.begin(name)
        eagerly = functools.partial(self._eager_program, trace, model, args, kwargs, retrace)
        return self.recorder.record_export(trace if self.recorder.compiling else eagerly)

    def _eager_program(
        self, trace: Function, model: Any, args: Any, kwargs: Any, retrace: Retrace | None = None
    ) -> EagerProgram:
        args, kwargs = copy_of_inputs(args, kwargs)
        with sys.modules["torch"].random.fork_rng(devices=[]):
            copy.deepcopy(model)(*args, **kwargs)
        return EagerProgram(self, model, trace, retrace or (lambda args, kwargs: trace()))

    def _package(self, compile_: Function, program: Function, path: Any, retrace: Retrace) -> Any:
        """Build an AOTInductor package. Under another backend, keep the exported program instead."""
        self.interceptor.begin("aoti")
        if self.recorder.compiling and self.backend == "inductor":
            return self.recorder.record_export(compile_)

        def keep() -> Any:
            exported = program() if self.backend == "eager" else program().run_decompositions()
            is_eager = isinstance(exported, EagerProgram)
            self.packages[str(path)] = exported._runnable() if is_eager else exported.module(), retrace
            return path

        return self.recorder.record_export(keep)


class EagerProgram:
    """An eager run's stand-in for a traced program. It traces only if the script inspects the graph."""

    def __init__(self, exporters: Exporters, model: Any, trace: Function, retrace: Retrace) -> None:
        self._exporters, self._trace, self._retrace = exporters, trace, retrace
        self._model = model
        self._traced: Any = None

    def module(self, *given: Any, **options: Any) -> Any:
        def retrace(args: Any, kwargs: Any) -> Any:
            return self._retrace(args, kwargs).module(*given, **options)

        return self._exporters.watched(self._runnable(*given, **options), retrace)

    def run_decompositions(self, *given: Any, **options: Any) -> EagerProgram:
        def decompose() -> Any:
            return self._real().run_decompositions(*given, **options)

        def retrace(args: Any, kwargs: Any) -> Any:
            return self._retrace(args, kwargs).run_decompositions(*given, **options)

        decomposed = EagerProgram(self._exporters, self._model, decompose, retrace)
        if self._traced is not None:
            decomposed._real()
        return self._exporters.recorder.record_export(lambda: decomposed)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runnable = self._model if self._traced is None else self._traced
        return self._exporters.watched(runnable.__call__, self._retrace)(*args, **kwargs)

    def _runnable(self, *given: Any, **options: Any) -> Any:
        if self._traced is not None:  # the script may have edited the graph
            return self._traced.module(*given, **options)
        return _view_of(self._model)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle ask for these
            raise AttributeError(name)
        return getattr(self._real(), name)

    def _real(self) -> Any:
        if self._traced is None:
            self._traced = self._trace()
        return self._traced


def _example(given: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """Return the model, `args` and `kwargs` from the arguments of a call to export."""
    named = {**dict(zip(("mod", "args", "kwargs"), given)), **options}
    return named.get("mod", named.get("f")), named.get("args", ()), named.get("kwargs")


def _retracer(export: Function, given: tuple[Any, ...], options: dict[str, Any]) -> Retrace:
    """Return a function that repeats this call of export with other inputs."""
    model, *example = _example(given, options)
    others = {name: value for name, value in options.items() if name not in ("mod", "f", "args", "kwargs")}
    is_dynamic = bool(given[3:] or options.get("dynamic_shapes") or options.get("constraints"))

    def retrace(args: Any, kwargs: Any) -> Any:
        # A program with dynamic shapes must hold for other sizes, so those are not traced again.
        if is_dynamic and differ_in_shapes_only((tuple(example[0]), example[1] or {}), (args, kwargs)):
            args, kwargs = example
        return export(model, args, kwargs, *given[3:], **others)

    return retrace


def _view_of(model: Any) -> Any:
    """Return a shallow copy of a module, which can be wrapped for recording without touching the original."""
    if not isinstance(model, sys.modules["torch"].nn.Module):
        return model
    view = copy.copy(model)
    vars(view)["forward"] = model.forward
    return view
