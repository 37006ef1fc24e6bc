"""How a GPU's trials are judged. Real torch runs on the CPU, with its answers about the GPU replaced."""

import pytest

from bot.reading.report import Report
from bot.writing.comment import write_comment
from testkit.fake_executor import FakeExecutor, error, failing, passing, releases, triage
from tests.runner.scripts import outcome
from workers.schema.reasons import Reason
from workers.schema.triage import ReportedEnvironment
from workers.verdict.judge import Judge
from workers.verdict.reporter import doubt_about

ANY_FAILURE = Judge(None, lambda failure: True)
# Its backend asks Inductor's own questions, as Inductor does for a graph on a GPU.
TESLA_T4 = """\
from types import SimpleNamespace
from unittest import mock
from torch._inductor import config

t4 = SimpleNamespace(name="Tesla T4", multi_processor_count=40)
cuda = torch.device("cuda", 0)

def inductor(graph, inputs):
    from torch._inductor import compile_fx, ir, utils
    interface = SimpleNamespace(is_bf16_supported=lambda **_: False, get_device_properties=lambda _: t4)
    node = ir.InputBuffer(name="x", layout=ir.FixedLayout(cuda, inputs[0].dtype, [1]))
    with mock.patch.object(compile_fx, "get_interface_for_device", lambda _: interface):
        compile_fx._check_triton_bf16_support(SimpleNamespace(graph_inputs={}, graph_outputs=[node]))
    with mock.patch.object(utils.DeviceProperties, "create", lambda _: t4):
        utils._use_template_for_cuda(node.layout, [torch.float32])
    return graph

f = torch.compile(lambda x: x + 1, backend=inductor)
"""


@pytest.mark.torch
@pytest.mark.parametrize(
    ("calls", "result", "doubt"),
    [
        ("f(x)", "good", None),
        ("config.max_autotune = True; f(x)", "good", Reason("gpu-skips-templates")),
        ("f(x); f(x.bfloat16())", "other", Reason("gpu-skips-frame")),
    ],
)
def test_a_pass_clears_nothing_where_torch_skipped_something_for_this_gpu(observe, calls, result, doubt):
    seen = observe(TESLA_T4 + calls)
    assert (outcome(seen)[0], doubt_about(seen, ANY_FAILURE)) == (result, doubt)


CAPTURE = """\
from unittest import mock

def forbidden(*arguments, **options):
    raise SystemExit("operation not permitted when stream is capturing")

f = compiled(lambda x: x * 3, lambda r: r * (1 + 2e-7))  # so that the float64 run is made too
x.requires_grad_()
f(x)
with mock.patch.multiple(torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: True):
    with mock.patch.multiple(torch.Tensor, to=forbidden, clone=forbidden):
        f(x).sum().backward()
"""


@pytest.mark.torch
def test_nothing_is_copied_while_the_script_captures_a_graph(observe):
    seen = observe(CAPTURE)
    assert (seen.eager.ended, seen.compiled.ended, seen.compiled.calls) == ("finished", "finished", 2)
    assert (seen.comparison.result, seen.comparison.no_float64) == (
        "rounding",
        "the script captures a CUDA graph",
    )
    assert doubt_about(seen, ANY_FAILURE) == Reason("unrecorded")


GARBAGE = """\
from repro_templates.harness.cuda import fill_new_tensors
fill_new_tensors(torch, "cpu")
kept = torch.zeros(4)
made = [torch.empty(4, requires_grad=True), torch.empty_like(x), x.new_empty(4)]
made += [torch.empty_strided([2], [3]), torch.empty(4, out=kept), kept]
torch.empty(2, 2, layout=torch.sparse_coo), torch.vmap(torch.empty_like)(x.view(2, -1))
print(*(set(bytes(tensor.untyped_storage().tolist())) for tensor in made))
"""


@pytest.mark.torch
def test_new_tensors_are_filled_with_garbage_and_no_others(observe):
    assert observe(GARBAGE).eager.output.split()[:6] == ["{74}"] * 4 + ["{0}"] * 2


# torch 2.9's settings, on a release that the tests have.
NEW_PRECISION = """\
from types import SimpleNamespace
from repro_templates.harness.float64_run import _input_error

def old_getter():
    raise RuntimeError("you have used a mix of the legacy and new APIs")

torch.get_float32_matmul_precision = old_getter
torch.backends.fp32_precision = "none"
for backend, name, precision in [
    ("cuda", "matmul", "tf32"), ("cudnn", "conv", "ieee"),
    ("mkldnn", "matmul", "bf16"), ("mkldnn", "conv", "none")
]:
    setattr(getattr(torch.backends, backend), name, SimpleNamespace(fp32_precision=precision))
tensors = [SimpleNamespace(dtype=torch.float32, is_cuda=is_cuda) for is_cuda in (True, False)]
print(*(_input_error(operator, tensor) for tensor in tensors for operator in ("mm", "convolution")))
"""


@pytest.mark.torch
def test_the_noise_follows_fp32_precision_and_asks_no_old_getter(observe):
    errors = list(map(float, observe(NEW_PRECISION).eager.output.split()[:4]))
    assert errors == [2**-10, 2**-18, 2**-7, 2**-18]


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("OSError", "CUDA_HOME environment variable is not set. Please set it to your CUDA install root."),
        ("AssertionError", "libcuda.so cannot found!"),
        ("CppCompileError", "/usr/bin/ld: cannot find -lcuda"),
        ("CppCompileError", "fatal error: cuda_runtime.h: No such file or directory"),
        ("RuntimeError", "Found Tesla P100 which is too old to be supported by the triton GPU compiler"),
        ("GPUTooOldForTriton", ""),
        ("RuntimeError", "Detected that PyTorch and TorchAudio were compiled with different CUDA versions."),
        ("PermissionError", "[Errno 13] Permission denied: '/tmp/cache'"),
    ],
)
def test_what_the_runner_lacks_is_no_bug(kind, message):
    seen = failing(error(stage="backend", chain=["BackendCompilerFailed", kind], message=message))
    assert outcome(seen) == ("other", Reason("runner-lacks-backend"))


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        (failing(), "`Tesla T4` |"),
        (passing(), "`Tesla T4`)"),
        (passing(skipped_for_gpu=["templates"]), "**No verdict**: the script passes, but this runner's GPU"),
    ],
)
def test_the_comment_names_the_gpu(seen, words):
    executor = FakeExecutor(lambda _: seen.model_copy(update={"gpu": "Tesla T4"}), torch=releases(["2.5.0"]))
    report = Report(is_compile=True, environment=ReportedEnvironment(torch="2.5.0"))
    assert words in write_comment(report, triage(executor, "2.5.0"), "acme/widgets#7")
