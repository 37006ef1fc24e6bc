"""Rewrites a GPU script for a runner that has no GPU, because many such bugs also show on a CPU."""

import ast
import logging
import re
from collections.abc import Callable
from enum import StrEnum

import libcst as cst

from repro_templates.models.live_code import LiveCode
from repro_templates.parsing import parse_python
from workers.schema.observation import Run
from workers.schema.triage import ReportedFailure
from workers.script.editing import (
    PARSE_ERRORS,
    Position,
    dotted,
    edit_script,
    first_line,
    insert_lines,
    replace_expression,
)
from workers.script.substitutes import missing_package

log = logging.getLogger(__name__)

# A CUDA device: `cuda`, `cuda:1`.
CUDA_DEVICE = re.compile(r"cuda(:\d+)?")
# Another vendor's device: `mps`, `xpu:0`.
OTHER_DEVICE = re.compile(r"(mps|xpu|hpu|npu)(:\d+)?")
# A function that only manages the GPU: `torch.cuda.synchronize`.
HOUSEKEEPING = re.compile(
    r"torch\.cuda\.(synchronize|empty_cache|set_device|ipc_collect|reset_(peak|max)_memory_\w+)"
)
# A function that reads the GPU's memory use: `torch.cuda.max_memory_allocated`.
MEMORY_QUERY = re.compile(r"torch\.cuda\.(max_)?memory_(allocated|reserved)")
# A CUDA stream, graph or device guard: `torch.cuda.Stream`, `torch.cuda.graph`.
STREAMS = re.compile(r"torch\.cuda\.(Stream|(current_|default_|set_)?stream|CUDAGraph|graph|device)")
MOCK = '__import__("unittest.mock").mock.MagicMock'
# A string that asks for a GPU: `"cuda:0"`, `"nccl"`, `"triton.cudagraphs"`.
GPU_STRING = re.compile(r"(cuda|mps|xpu|hpu|npu)(:\S*)?|nccl|triton(\.\w+)*")
# A name that needs a GPU: `torch.cuda.Event`, `triton`. `torch.cuda.is_available` needs none.
GPU_NAME = re.compile(r"torch\.cuda\.(?!manual_seed|is_available)|\btriton\b")
# An error about a missing device: "Torch not compiled with CUDA enabled".
NO_SUCH_DEVICE = re.compile(
    r"\b(CUDA|NVIDIA|MPS|XPU|NCCL|GPUs?)\b|\b(cuda|mps|xpu|hpu) device|'torch\.hpu'|string: npu"
)
FAKE_MODE = (
    "from torch._subclasses.fake_tensor import FakeTensorMode",
    "FakeTensorMode(allow_non_fake_inputs=True).__enter__()",
)
# A word in a reported error that points to a GPU: "CUBLAS_STATUS_NOT_SUPPORTED".
GPU_FAILURE = re.compile(r"cuda|triton|cublas|cudnn|nccl|\bptx|\bgpu|\bhip\b", re.IGNORECASE)


class DeviceChange(StrEnum):
    """A change that moves a script to the CPU. The issue comment lists changes in this order."""

    DEVICE_NAME = 'changed the device "cuda" to "cpu"'
    OTHER_DEVICE = 'changed another vendor\'s device to "cpu"'
    DEVICE_INDEX = 'changed a GPU\'s number to "cpu"'
    BACKEND = 'changed the backend "nccl" to "gloo"'
    METHOD = "changed .cuda() to .cpu()"
    CHECK = "took out the check for a GPU"
    AUTOCAST = "changed CUDA's autocast to the CPU's"
    HOUSEKEEPING = "took out calls that only manage the GPU"
    MEMORY = "replaced queries of GPU memory with 0"
    DEVICE_IDS = "changed device_id, device_ids and output_device to None"
    COUNT = "took the number of GPUs to be 1"
    EVENTS = "replaced CUDA's events, which now time nothing"
    STREAMS = "replaced CUDA's streams, graphs and device guards, which now do nothing"
    PINNING = "took out the pinning of memory"
    PRECISION = "changed float16 to bfloat16"


# Calls that are replaced by a value: the function's name, the value, and the change to report.
CALL_REPLACEMENTS = (
    (HOUSEKEEPING, "None", DeviceChange.HOUSEKEEPING),
    (MEMORY_QUERY, "0", DeviceChange.MEMORY),
    (re.compile(r"torch\.cuda\.(current_device|get_device_name)"), '"cpu"', DeviceChange.DEVICE_NAME),
    (re.compile(r"torch\.cuda\.device_count"), "1", DeviceChange.COUNT),
    (re.compile(r"torch\.cuda\.Event"), f"{MOCK}(elapsed_time=lambda end: 1.0)", DeviceChange.EVENTS),
    (STREAMS, f"{MOCK}()", DeviceChange.STREAMS),
)
# The usual names of a variable that holds the index of a GPU.
GPU_INDEX_NAMES = ("rank", "local_rank", "device_id", "gpu_id")
Replacement = tuple[cst.CSTNode, DeviceChange] | None


def wants_gpu(script: str) -> bool:
    """Return whether the script's reachable code names a GPU. Only a run shows whether it needs one."""
    try:
        live = LiveCode(script).nodes
    except PARSE_ERRORS as error:
        log.warning("a script doesn't parse, so it is taken to need no GPU: %s", error)
        return False
    reached, pending = set(live), live[:1]
    while pending:
        node = pending.pop()
        if _names_a_gpu(node):
            return True
        if node in reached or not isinstance(node, ast.FunctionDef):
            pending += ast.iter_child_nodes(node)
    return False


def asked_for_gpu(run: Run) -> bool:
    """Return whether an eager run on a CPU tried to use a GPU or Triton."""
    message = run.error.message if run.error else ""
    return run.used_gpu or missing_package(run) == "triton" or bool(NO_SUCH_DEVICE.search(message))


def mentions_gpu(failure: ReportedFailure | None) -> bool:
    """Return whether the reported error names CUDA, Triton or another GPU library."""
    return bool(failure and GPU_FAILURE.search(f"{failure.type} {failure.message}"))


def move_to_cpu(script: str) -> tuple[str, list[str]]:
    """Return the script rewritten for the CPU, and a description of each change."""
    return _apply_replacements(
        script, lambda node: _call_on_cpu(node) or _value_on_cpu(node) or _argument_on_cpu(node)
    )


def to_bfloat16(script: str) -> tuple[str, list[str]]:
    """Return the script with bfloat16 in place of float16, and a description of the change.

    A CPU lacks many float16 kernels, and libraries skip float16 mixed precision there.
    """
    return _apply_replacements(script, _in_bfloat16)


def with_fake_tensors(script: str) -> str:
    """Enter FakeTensorMode after the script's leading imports, so that CUDA tensors need no GPU."""
    statements = parse_python(script).body
    first = next(
        (node for node in statements if not isinstance(node, ast.Import | ast.ImportFrom)), statements[-1]
    )
    return insert_lines(script, first_line(first), *FAKE_MODE)


def _apply_replacements(script: str, replace: Callable[[cst.CSTNode], Replacement]) -> tuple[str, list[str]]:
    """Apply `replace` to every node. Return the new script, and a description of each change."""
    made: set[DeviceChange] = set()

    def edit(node: cst.CSTNode, _: Position) -> cst.CSTNode:
        if replacement := replace(node):
            node, change = replacement
            made.add(change)
        return node

    edited = edit_script(script, edit)
    if edited == script:
        return script, []
    return edited, [change.value for change in DeviceChange if change in made]


def _names_a_gpu(node: ast.AST) -> bool:
    match node:
        case ast.Constant(value=str(text)):
            return bool(GPU_STRING.fullmatch(text))
        case ast.Name(id=name) | ast.alias(name=name) | ast.ImportFrom(module=str(name)):
            return bool(GPU_NAME.search(name))
        case ast.Attribute(value=ast.Attribute(value=ast.Name(id="torch"), attr="cuda"), attr=name):
            return bool(GPU_NAME.search(f"torch.cuda.{name}"))
        case (
            ast.Attribute(attr="triton")
            | ast.Call(func=ast.Attribute(attr="cuda" | "xpu"))
            | ast.Call(func=ast.Attribute(attr="to"), args=[ast.Constant(value=0), *_])
        ):
            return True
        case (
            ast.keyword(arg=str(name), value=ast.Constant(value=value))
            | ast.Assign(
                targets=[ast.Name(id=name) | ast.Attribute(attr=name)], value=ast.Constant(value=value)
            )
        ):
            return (name, value) in (("device", 0), ("mixed_precision", "fp16"))
        case ast.arguments(args=parameters, defaults=defaults):
            pairs = zip(reversed(parameters), reversed(defaults), strict=False)
            return any(_names_a_gpu(ast.keyword(parameter.arg, default)) for parameter, default in pairs)
    return False


def _call_on_cpu(node: cst.CSTNode) -> Replacement:
    """Return the CPU version of a call such as `x.cuda()`, or None if it needs no change."""
    match node:
        case cst.Call(
            func=cst.Attribute(attr=cst.Name("cuda")) as method,
            args=[] | [cst.Arg(cst.Integer() | cst.Name())],
        ):
            moved = node.with_changes(func=method.with_changes(attr=cst.Name("cpu")), args=[])
            return replace_expression(node, moved), DeviceChange.METHOD
        case cst.Call(func=cst.Attribute(attr=cst.Name("pin_memory")) as method, args=[]):
            return node.with_changes(func=method.with_changes(attr=cst.Name("cpu"))), DeviceChange.PINNING
        case cst.Call(cst.Attribute(attr=cst.Name("to")), [cst.Arg(index, None), *_]) if _is_gpu_index(index):
            return _replace_in(node, index, '"cpu"'), DeviceChange.DEVICE_INDEX
        case cst.Call(
            args=[cst.Arg(cst.SimpleString(raw_value="cpu")) as kind, cst.Arg(cst.Integer() | cst.Name())]
        ):
            if dotted(node.func).split(".")[-1] == "device":  # this was `device("cuda", 1)`
                moved = node.with_changes(args=[cst.Arg(kind.value)])
                return replace_expression(node, moved), DeviceChange.DEVICE_NAME
        case cst.Call():
            for pattern, value, change in CALL_REPLACEMENTS:
                if pattern.fullmatch(dotted(node.func)):
                    return replace_expression(node, value), change
    return None


def _value_on_cpu(node: cst.CSTNode) -> Replacement:
    """Return the CPU version of a device string, an autocast or a check for a GPU, or None."""
    match node:
        case cst.SimpleString() if CUDA_DEVICE.fullmatch(node.raw_value):
            moved_name = node.with_changes(value=f"{node.prefix}{node.quote}cpu{node.quote}")
            return moved_name, DeviceChange.DEVICE_NAME
        case cst.SimpleString() if OTHER_DEVICE.fullmatch(node.raw_value):
            return node.with_changes(value=f"{node.quote}cpu{node.quote}"), DeviceChange.OTHER_DEVICE
        case cst.SimpleString(raw_value="nccl"):
            return node.with_changes(value=node.value.replace("nccl", "gloo")), DeviceChange.BACKEND
        case cst.FormattedString(
            parts=[cst.FormattedStringText("cuda")]
            | [cst.FormattedStringText("cuda:"), cst.FormattedStringExpression()]
        ):
            moved = node.with_changes(parts=[cst.FormattedStringText("cpu")])
            return replace_expression(node, moved), DeviceChange.DEVICE_NAME
        case cst.Attribute(value=cst.Attribute(value=cuda)) if dotted(node) == "torch.cuda.amp.autocast":
            return node.with_deep_changes(cuda, attr=cst.Name("cpu")), DeviceChange.AUTOCAST
        case cst.UnaryOperation(cst.Not(), check) if _is_gpu_check(check):
            return replace_expression(node, "False"), DeviceChange.CHECK
        case cst.Assert(test=check):
            while isinstance(check, cst.BooleanOperation):
                check = check.left
            if _is_gpu_check(check):
                return _replace_in(node, check, "True"), DeviceChange.CHECK
    return None


def _argument_on_cpu(node: cst.CSTNode) -> Replacement:
    """Return the CPU version of `device=0`, `device_ids=[0]` or `pin_memory=True`, or None."""
    for name in ("device_id", "device_ids", "output_device"):
        if isinstance(node, cst.Arg) and (value := _value_given_to(name, node)):
            return _replace_in(node, value, "None"), DeviceChange.DEVICE_IDS
    match _value_given_to("pin_memory", node):
        case cst.Name("True") as pinned:
            return _replace_in(node, pinned, "False"), DeviceChange.PINNING
    device = _value_given_to("device", node)
    if device and _is_gpu_index(device):
        return _replace_in(node, device, '"cpu"'), DeviceChange.DEVICE_INDEX
    return None


def _in_bfloat16(node: cst.CSTNode) -> Replacement:
    match node:
        case cst.Attribute() if dotted(node) in ("torch.float16", "torch.half"):
            return node.with_changes(attr=cst.Name("bfloat16")), DeviceChange.PRECISION
        case cst.Call(func=cst.Attribute(attr=cst.Name("half")) as method, args=[]):
            return node.with_deep_changes(method, attr=cst.Name("bfloat16")), DeviceChange.PRECISION
    match _value_given_to("mixed_precision", node):
        case cst.SimpleString(raw_value="fp16") as text:
            return _replace_in(node, text, text.value.replace("fp16", "bf16")), DeviceChange.PRECISION
    return None


def _replace_in(node: cst.CSTNode, old: cst.BaseExpression, new: str) -> cst.CSTNode:
    replaced = node.deep_replace(old, replace_expression(old, new))
    assert isinstance(replaced, cst.CSTNode)
    return replaced


def _is_gpu_index(node: cst.BaseExpression) -> bool:
    return (isinstance(node, cst.Integer) and node.value == "0") or dotted(node) in GPU_INDEX_NAMES


def _is_gpu_check(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.Call) and dotted(node.func) == "torch.cuda.is_available"


def _value_given_to(name: str, node: cst.CSTNode) -> cst.BaseExpression | None:
    """Return the value if the node is `name=value`: an argument, a parameter's default or an assignment."""
    match node:
        case (
            cst.Arg(keyword=cst.Name() as target, value=value)
            | cst.Param(name=target, default=value)
            | cst.Assign(targets=[cst.AssignTarget(target)], value=value)
        ) if dotted(target).split(".")[-1] == name:
            return value
    return None
