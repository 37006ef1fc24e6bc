"""The ways into the compiler beside torch.compile: export, AOTInductor, ONNX, make_fx and their like.

Most have two steps, tracing and then calling what was traced. Where a compiled run traces, an eager run calls
the model on copies of the inputs, and goes on with an `EagerProgram`. Both runs so make the same calls.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from repro_templates.harness.example import Example, weights_of
from repro_templates.harness.importing import when_imported
from repro_templates.harness.unrecorded import note_unrecorded

if TYPE_CHECKING:
    from repro_templates.harness.interception import Interceptor
    from repro_templates.harness.recorder import Recorder

Function = Callable[..., Any]
MEANT_BY = {
    "torch._dynamo": "dynamo",
    "torch.onnx": "onnx",
    "torch._dynamo.compiled_autograd": "compiled_autograd",
}


class ExportResult(NamedTuple):
    graph_module: Any
    guards: Any


class Exporters:
    def __init__(self, interceptor: Interceptor, recorder: Recorder) -> None:
        self.interceptor, self.recorder = interceptor, recorder
        self.backend = interceptor.request.arguments.get("backend", "inductor")
        self.packages: dict[str, Any] = {}  # by path: what runs in place of AOTInductor's output

    def install(self) -> None:
        for module, name, adapter in (
            ("torch.export", "export", self.export),
            ("torch.export", "export_for_training", self.export),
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
            # Dynamo knows some of these by identity, so they are left alone where the script can't mean them.
            words = name.rpartition(".")[2], MEANT_BY.get(module, "")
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
        export = functools.partial(original, *given, **options)
        return self._trace("export", export, *_example(given, options), static=_is_static(given, options))

    def make_fx(self, original: Function, function: Any, *given: Any, **options: Any) -> Any:
        tracer = original(function, *given, **options)

        def trace(*args: Any) -> Any:
            # Even a symbolic trace has assumed things of the shapes, and its graph doesn't check them.
            traced = self._trace("make_fx", functools.partial(tracer, *args), function, args, {}, static=True)
            return traced if isinstance(traced, EagerProgram) else self.watched(traced)

        return trace

    def aot_function(self, original: Function, function: Any, *given: Any, **options: Any) -> Any:
        self.interceptor.begin("aot_function")
        if self.recorder.compiling:
            function = original(function, *given, **options)
            self.recorder.graphs += 1  # Dynamo's counter doesn't see it
        return self.watched(function)

    def dynamo_export(self, original: Function, function: Any, *inputs: Any, **options: Any) -> Any:
        """Older releases take the inputs in the same call."""

        def trace(*args: Any, **kwargs: Any) -> Any:
            def export() -> Any:
                exported = original(function, *inputs, **options)
                return exported if inputs else exported(*args, **kwargs)

            traced = self._trace("export", export, function, args, kwargs)
            if isinstance(traced, EagerProgram):
                return ExportResult(EagerProgram(self, function, lambda: export()[0], traced._example), set())
            return ExportResult(self.watched(traced[0]), traced[1])

        return trace(*inputs) if inputs else trace

    def explain(self, original: Function, function: Any, *inputs: Any, **options: Any) -> Any:
        # It compiles anew what lies under torch.compile, and so under our wrapper.
        inner = (
            getattr(function, "__wrapped__", function)
            if hasattr(function, "get_compiler_config")
            else function
        )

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
        """Each backward pass is then a call, whose results are the gradients."""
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
        return self.recorder.trace(functools.partial(original, *given, **options))

    def package(self, original: Function, program: Any, *given: Any, **options: Any) -> Any:
        path = options.get("package_path") or f"package-{len(self.packages)}.pt2"
        return self._package(functools.partial(original, program, *given, **options), lambda: program, path)

    def export_and_package(self, original: Function, *given: Any, **options: Any) -> Any:
        example, shapes = _example(given, options), options.get("dynamic_shapes")
        export = functools.partial(sys.modules["torch"].export.export, *example, dynamic_shapes=shapes)
        twin = functools.partial(self._twin, export, *example, static=_is_static(given, options))
        program = export if self.recorder.compiling else twin
        path = f"package-{len(self.packages)}.so"
        return self._package(functools.partial(original, *given, **options), program, path)

    def load(self, original: Function, path: Any, *given: Any, **options: Any) -> Any:
        if str(path) in self.packages:
            return self.watched(self.packages[str(path)].__call__)
        return self.watched(original(path, *given, **options))

    def watched(self, runnable: Any, example: Example | None = None) -> Any:
        """By design a traced program keeps no Python state, aliasing or requires_grad: only values count."""
        is_a_module = isinstance(runnable, sys.modules["torch"].nn.Module)
        call = runnable._call_impl if is_a_module else runnable

        recorded = self.recorder.watch(call, None, values_only=True)

        # Round the recorded call, and not inside it, where it would be timed.
        def checked(*args: Any, **kwargs: Any) -> Any:
            assert example
            if self.recorder.uncovered_call is None and not example.covers(args, kwargs):
                self.recorder.uncovered_call = self.recorder.calls - self.recorder.in_call
            result = recorded(*args, **kwargs)
            example.note_call(runnable)
            return result

        watched = checked if example else recorded
        if not is_a_module:
            return watched
        # Module.compile's own hook, which copies and pickles leave out.
        runnable._compiled_call_impl = watched
        return runnable

    def _trace(
        self, name: str, trace: Function, model: Any, args: Any, kwargs: Any, *, static: bool = False
    ) -> Any:
        self.interceptor.begin(name)
        eagerly = functools.partial(self._twin, trace, model, args, kwargs, static=static)
        return self.recorder.trace(trace if self.recorder.compiling else eagerly)

    def _twin(self, trace: Function, model: Any, args: Any, kwargs: Any, *, static: bool) -> EagerProgram:
        import torch
        from torch.utils._pytree import tree_map_only

        example = Example(model, args, kwargs or {}, static=static)
        args, kwargs = tree_map_only(torch.Tensor, _copied, (args, kwargs or {}))
        # Export traces with fake tensors, which have no values to give away.
        escapes = (
            example.noting_escapes() if "make_fx" in self.interceptor.backends else contextlib.nullcontext()
        )
        with torch.random.fork_rng(devices=[]), escapes:
            copy.deepcopy(model)(*args, **kwargs)
        example.note_tensors()
        return EagerProgram(self, _sharing_weights(model), trace, example)

    def _package(self, compile_: Function, program: Function, path: Any) -> Any:
        """Under another backend the exported program runs as it is, which tells the layer at fault."""
        self.interceptor.begin("aoti")
        if self.recorder.compiling and self.backend == "inductor":
            return self.recorder.trace(compile_)

        def keep() -> Any:
            exported = program() if self.backend == "eager" else program().run_decompositions()
            self.packages[str(path)] = exported.module()
            return path

        return self.recorder.trace(keep)


class EagerProgram:
    """Stands for what was traced. Asked about its graph, it traces after all, and the run proves less."""

    def __init__(self, exporters: Exporters, model: Any, trace: Function, example: Example) -> None:
        self._exporters, self._model, self._trace, self._example = exporters, model, trace, example
        self._traced: Any = None

    def module(self, *given: Any, **options: Any) -> Any:
        # The script may have edited the graph.
        is_traced = self._traced is not None
        module = self._traced.module(*given, **options) if is_traced else _sharing_weights(self._model)
        return self._exporters.watched(module, self._example)

    def run_decompositions(self, *given: Any, **options: Any) -> EagerProgram:
        def decompose() -> Any:
            return self._real().run_decompositions(*given, **options)

        decomposed = EagerProgram(self._exporters, self._model, decompose, self._example)
        if self._traced is not None:
            decomposed._real()
        return self._exporters.recorder.trace(lambda: decomposed)  # type: ignore[no-any-return]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        runnable = self._model if self._traced is None else self._traced
        return self._exporters.watched(runnable, self._example)(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle ask for these
            raise AttributeError(name)
        return getattr(self._real(), name)

    def _real(self) -> Any:
        if self._traced is None:
            self._traced = self._trace()
        return self._traced


def _example(given: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The model, `args` and `kwargs` in a call of export."""
    named = {**dict(zip(("mod", "args", "kwargs"), given)), **options}
    return named.get("mod", named.get("f")), named.get("args", ()), named.get("kwargs")


def _is_static(given: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """Whether a call of export asks for no dynamic shapes."""
    return not (given[3:] or options.get("dynamic_shapes") or options.get("constraints"))


def _sharing_weights(model: Any) -> Any:
    return copy.deepcopy(model, {id(tensor): tensor for tensor in weights_of(model)})


def _copied(tensor: Any) -> Any:
    return copy.deepcopy(tensor) if tensor.is_leaf else tensor.detach().clone().requires_grad_().clone()
