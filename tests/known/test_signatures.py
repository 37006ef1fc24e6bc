"""Which issues get which known failure. Nothing is run."""

import ast
import time
from pathlib import Path

import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Issue
from workers.environments.packages import requirements_of
from workers.known import known_failures
from workers.schema.triage import Job, Matrix
from workers.search.other_scripts import template_job

ISSUES = Path(__file__).parent / "issues"
DOCS = Path(__file__).parents[2] / "docs" / "known-failures.md"
LIBRARY = "/opt/venv/lib/python3.11/site-packages/transformers"
# A sample, a piece of it, and what takes that piece's place.
OTHER_WORDINGS = [
    ("branch-on-tensor", "UserError: Dynamic control flow is", "Unsupported: Data-dependent branching\n"),
    ("item-in-graph", ": Tensor.item", ": Unsupported Tensor.item() call with capture_scalar_outputs=False"),
    ("logger-in-graph", "Logger not", "logging.Logger method not"),
    ("logger-in-graph", "To avoid", "\n  Hint: use `config.ignore_logging_functions.add(logger.debug)`."),
    ("lora-swap-recompiles", "Switching the LoRA recompiles", "Recompiles after I load another LoRA into"),
    ("missing-cpp-compiler", "InvalidCxxCompiler: No working", "RuntimeError: Compiler: cl is not found.\n"),
    ("missing-triton", "RuntimeError: Cannot", "TritonMissing: Cannot"),
    ("offload-hook-on-wrapper", "'OptimizedModule' object has no attribute '_hf_hook'", "_hf_hook"),
    ("orig-mod-in-checkpoint", '"_orig_mod.stem', '"module._orig_mod.stem'),
    ("python-too-new", "Error: Python 3.11+", "Error: Dynamo is not supported on Python 3.12+\n"),
    ("resolution-recompiles", "for each new resolution", "whenever the image size changes"),
]
NEAR_MISSES = [
    ("branch-on-tensor", "torch.isinf(hidden).any()", "self.training"),
    ("branch-on-tensor", "/srv/app", LIBRARY),
    ("branch-on-tensor", "The model is", "I call torch.export on it. The model is"),
    ("checkpoint-into-wrapper", ': "stem.weight"', ': "_orig_mod.trunk.weight"'),
    ("checkpoint-into-wrapper", ': "stem.weight"', ': "module.stem.weight"'),
    ("cuda-graph-output-overwritten", "once without.", "once without, and `.clone()` both results."),
    ("cuda-graph-output-overwritten", "line 61, in <module>", "line 825, in _engine_run_backward"),
    ("group-offload-fullgraph", "hooks/group_offloading.py", "hooks/layerwise_casting.py"),
    ("item-in-graph", "sigma = self.sigmas[index].item()", "if self.sigmas[index].item() > 1:"),
    ("item-in-graph", "self.sigmas[index].item()", "torch.full((2,), width)"),
    ("logger-in-graph", "/srv/app", LIBRARY),
    ("logger-in-graph", "Debug logging", "config.ignore_logger_methods.add(log.debug)\n\nLogging"),
    ("lora-swap-recompiles", "Switching the LoRA", "Changing the LoRA scale"),
    ("lora-swap-recompiles", "Switching the LoRA", "With a LoRA, a longer prompt"),
    ("lora-swap-recompiles", "`load_lora_weights`", "`load_lora_weights(hotswap=True)`"),
    ("missing-cpp-compiler", "InvalidCxxCompiler: No working C++ compiler found", "CppCompileError: Error"),
    ("missing-python-headers", "Python.h", "stddef.h"),
    ("missing-triton", "Cannot find a working triton installation", "Triton Error [CUDA]: invalid argument"),
    ("offload-hook-on-wrapper", "'OptimizedModule'", "'T5EncoderModel'"),
    ("offload-hook-on-wrapper", "remove_hook_from_module", "find_device"),
    ("orig-mod-in-checkpoint", "_orig_mod.", "module."),
    ("orig-mod-in-checkpoint", ': "stem.weight"', ': "_orig_mod.trunk.weight"'),
    ("python-too-new", "Python 3.11+ not yet", "Windows not yet"),
    ("python-too-new", "not yet supported for torch.compile", "is required"),
    ("resolution-recompiles", "long wait.", "long wait, even with `dynamic=True`."),
    ("resolution-recompiles", "size mismatch at index 2", "dtype mismatch"),
    ("resolution-recompiles", "for each new resolution", "for each prompt at a fixed resolution"),
    ("wrapper-is-no-container", "'OptimizedModule'", "'NoneType'"),
    ("wrapper-is-no-container", "backbone[0].requires_grad_(False)", 'weights = saved["model"]'),
]
TEMPLATES = [known for known in known_failures().values() if known.script]


def read(name, piece="", replacement=""):
    text = (ISSUES / f"{name}.md").read_text()
    assert piece in text
    title, _, body = text.replace(piece, replacement).partition("\n")
    return read_issue(Issue(title=title.removeprefix("# "), body=body))


@pytest.mark.parametrize("name", known_failures())
def test_a_sample_fits_its_own_file_alone(name):
    report = read(name)
    assert (report.is_compile, report.is_defect, report.known_failures) == (True, True, [name])


@pytest.mark.parametrize(("name", "piece", "replacement"), OTHER_WORDINGS)
def test_so_does_another_wording(name, piece, replacement):
    assert read(name, piece, replacement).known_failures == [name]


@pytest.mark.parametrize(("name", "piece", "replacement"), NEAR_MISSES)
def test_a_near_miss_fits_none(name, piece, replacement):
    report = read(name, piece, replacement)
    assert report.failure is not None
    assert report.known_failures == []


@pytest.mark.parametrize("name", known_failures())
def test_a_long_and_repetitive_text_is_matched_quickly(name):
    signature, sample = known_failures()[name].signature, (ISSUES / f"{name}.md").read_text()
    fillers = ("\n", " ", "a", "recompile ", "if ", "from user code:", sample.replace("\n", " "))
    started = time.process_time()
    for filler in fillers:
        for pattern in [*signature.mentions, *signature.unless]:
            pattern.search(filler * (65_000 // len(filler)))
    assert time.process_time() - started < 1


@pytest.mark.parametrize("known", TEMPLATES, ids=lambda known: known.name)
def test_a_template_names_its_versions_and_its_edits_fit_it(known):
    assert {"torch", *requirements_of(known.script).libraries, *known.vary} <= known.versions.keys()
    for remedy in (each for each in known.remedies if each.edits):
        assert ast.dump(ast.parse(remedy.applied_to(known.script))) != ast.dump(ast.parse(known.script))


@pytest.mark.parametrize("name", known_failures())
def test_the_manual_lists_it(name):
    assert f"| `{name}` |" in DOCS.read_text()


@pytest.mark.parametrize(
    ("refused", "asked_for", "torch", "python"),
    [
        ("3.12", None, "2.3", "3.12"),
        ("3.13", None, "2.5", "3.13"),
        ("3.14", None, "2.9", None),  # the runner lacks it
        ("3.12", "3.11", "2.3", "3.11"),
    ],
)
def test_a_refused_python_is_tried_with_the_last_torch_that_refuses_it(refused, asked_for, torch, python):
    failure = read("python-too-new", "3.11+", f"{refused}+").failure
    job = Job(snippet=None, failure=failure, matrix=Matrix(python=asked_for))
    made = template_job(job, known_failures()["python-too-new"], ["3.11", "3.12", "3.13"])
    assert (made.environment.torch, made.matrix.python) == (torch, python)
