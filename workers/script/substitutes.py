"""Edits that get a script past what only the reporter has: files, downloads, packages, memory and time.

Each edit keeps every line at its number, and changes nothing where it doesn't apply.
"""

import ast
import logging
import re
from collections.abc import Callable, Iterator

import libcst as cst

from repro_templates.parsing import parse_python
from workers.schema.observation import Run
from workers.schema.triage import DescribedTensor
from workers.script.editing import (
    PARSE_ERRORS,
    Position,
    dotted,
    edit_script,
    index_by_end,
    keyword_argument,
    keyword_of,
    last_line,
    line_breaks,
    parses,
    replace_expression,
    source_of,
    spans,
    with_value,
)

log = logging.getLogger(__name__)

NO_DOWNLOAD = {"weights": "None", "weights_backbone": "None", "pretrained": "False"}
# A value that asks for pretrained weights: `True`, `ResNet18_Weights.DEFAULT`.
PRETRAINED = re.compile(r"^True$|_Weights\.")
PICTURE = DescribedTensor(shape=(3, 224, 224), dtype="uint8")
# Functions that read a file, by the end of their name, and the code that replaces their call.
READERS = {
    "Image.open": '{module}.linear_gradient("L").convert("RGB")',
    "read_image": "{picture}",
    "decode_image": "{picture}",
    "imread": "{picture}.permute(1, 2, 0).contiguous().numpy()",
    **dict.fromkeys(("np.load", "numpy.load", "loadtxt", "genfromtxt"), "{tensor}.numpy()"),
    "torch.load": "{tensor}",
}
# The sizes of a tiny model. transformers maps these names to each model's own.
SMALL_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
# A model's config class: `LlamaConfig`, but not `AutoConfig` or `LoraConfig`.
CONFIG = re.compile(r"(?:^|\.)(?!Auto|Generation|Compile|Lora|BitsAndBytes|TorchAo)[A-Z]\w*Config$")
# torchvision's data sets of labelled images, each with the shape of one image.
DATA_SETS = {
    "MNIST": (1, 28, 28),
    "FashionMNIST": (1, 28, 28),
    "CIFAR10": (3, 32, 32),
    "CIFAR100": (3, 32, 32),
    "ImageFolder": (3, 224, 224),
    "ImageNet": (3, 224, 224),
}
FAKE_DATASET_SIZE = 256
# Dynamo makes a size dynamic in the second step, and the third step runs that dynamic graph.
FEW_STEPS = 3
# transformers compiles `generate` by itself only on a GPU, unless this attribute is set.
COMPILE_CONFIG = '(lambda c: setattr(c, "_compile_all_devices", True) or c)({config})'
NEW_COMPILE_CONFIG = '__import__("transformers").CompileConfig()'
# A line that holds only a comment: `    # x = x.half()`.
COMMENTED = re.compile(r"(?P<margin>\s*)# ?(?P<code>\S.*)")


def random_tensor_code(tensor: DescribedTensor) -> str:
    """Return code that makes such a tensor. Integers are 0 or 1, so that they are valid indices."""
    if "float" not in tensor.dtype:
        return f"torch.randint(0, 2, {tensor.shape}, dtype=torch.{tensor.dtype})"
    if tensor.dtype == "float32":
        return f"torch.randn({tensor.shape})"
    return f"torch.randn({tensor.shape}, dtype=torch.{tensor.dtype})"


def with_line_uncommented(script: str, line: int) -> str:
    """Uncomment a line, and comment out an adjacent line that it was an alternative to."""
    lines = script.split("\n")
    lines[line - 1] = COMMENTED.sub(r"\g<margin>\g<code>", lines[line - 1], count=1)
    return "\n".join(_comment_out_alternative(lines, line - 1))


def _comment_out_alternative(lines: list[str], index: int) -> list[str]:
    """Comment out an adjacent line that assigns the same name as the line at `index`.

    A line such as `model = torch.compile(model)` needs its neighbour, so then both stay.
    """
    target, equals, _ = lines[index].partition(" = ")
    for neighbour in (index - 1, index + 1):
        other = lines[neighbour] if 0 <= neighbour < len(lines) else ""
        is_a_wrapper = re.search(rf"compile\({re.escape(target.strip())}[,)]", lines[index])
        if equals and not is_a_wrapper and other.startswith(f"{target} = ") and parses(other.strip()):
            margin = other[: len(other) - len(other.lstrip())]
            return [*lines[:neighbour], f"{margin}# {other.strip()}", *lines[neighbour + 1 :]]
    return lines


def with_random_weights(script: str) -> str:
    """Turn off `weights=` and `pretrained=` in calls that build a model, so that nothing is downloaded."""

    def turned_off(arg: cst.Arg) -> cst.Arg:
        names_weights = isinstance(arg.value, cst.SimpleString) or PRETRAINED.search(dotted(arg.value))
        if keyword_of(arg) in NO_DOWNLOAD and names_weights:
            return with_value(arg, NO_DOWNLOAD[keyword_of(arg)])
        return arg

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        return _without_torch_hub(call.with_changes(args=list(map(turned_off, call.args))))

    return _edit_calls(script, edit)


def _without_torch_hub(call: cst.Call) -> cst.Call:
    """Replace `torch.hub.load("pytorch/vision", ...)` with the installed torchvision's builder."""
    if not (dotted(call.func).endswith("hub.load") and len(call.args) > 1):
        return call
    repository = call.args[0].value
    if not (isinstance(repository, cst.SimpleString) and repository.raw_value.startswith("pytorch/vision")):
        return call
    builder = cst.parse_expression('__import__("torchvision").models.get_model')
    edited = replace_expression(call, call.with_changes(func=builder, args=call.args[1:]))
    assert isinstance(edited, cst.Call)
    return edited


def without_the_checkpoint(script: str, line: int) -> str:
    """Comment out the loading of a checkpoint that starts on this line.

    The statement and all that use its result are skipped, provided that one of them calls `load_state_dict`.
    """
    for block in _blocks_around(parse_python(script), line):
        made: set[str] = set()
        skipped = []
        for statement in block:
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            if spans(statement, line) or made & {name.id for name in names}:
                skipped.append(statement)
                made |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if any("load_state_dict" in ast.unparse(statement) for statement in skipped):
            return _commented_out(script, skipped)
    return script


def with_made_up_file(script: str, line: int, tensor: str) -> str:
    """Replace the file that this line reads (an image, a data set, an array or a tensor) with fake data.

    `tensor` is the code that stands in for an array or a tensor, or "" if the issue describes none.
    """
    statement = next(
        (node for block in _blocks_around(parse_python(script), line) for node in block if spans(node, line)),
        None,
    )

    def edit(call: cst.Call, end: Position) -> cst.BaseExpression:
        name = dotted(call.func)
        if size := DATA_SETS.get(name.rpartition(".")[2]):
            return _as_fake_data(call, size)  # on any line, because the other splits are missing too
        code = next((code for ending, code in READERS.items() if name.endswith(ending)), None)
        if not (code and statement and spans(statement, end[0])):
            return call
        if "{tensor}" in code and not tensor:
            return call
        module = name.rpartition(".")[0]
        return replace_expression(
            call, code.format(module=module, picture=random_tensor_code(PICTURE), tensor=tensor)
        )

    return _edit_calls(script, edit)


def _as_fake_data(call: cst.Call, size: tuple[int, int, int]) -> cst.BaseExpression:
    """Replace a torchvision data set with `FakeData` that has the same transforms."""
    kept = [arg for arg in call.args if keyword_of(arg).endswith("transform")]
    fake = cst.parse_expression(f'__import__("torchvision").datasets.FakeData({FAKE_DATASET_SIZE}, {size})')
    assert isinstance(fake, cst.Call)
    transforms = [keyword_argument(keyword_of(arg), arg.value) for arg in kept]
    return replace_expression(call, fake.with_changes(args=[*fake.args, *transforms]))


def with_fewer_steps(script: str) -> str:
    """Cut each outermost loop over a `range` to a few steps.

    Loops in a class are left alone, because they build or run a model's layers.
    """
    pending: list[ast.AST] = [parse_python(script)]
    ranges = []
    while pending:
        node = pending.pop()
        if isinstance(node, ast.For):
            ranges += [part for part in ast.walk(node.iter) if isinstance(part, ast.Call)]
        elif not isinstance(node, ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    ends = index_by_end(script, ranges)

    def edit(call: cst.Call, end: Position) -> cst.BaseExpression:
        if end not in ends or dotted(call.func) != "range":
            return call
        first_steps = cst.Slice(None, cst.Integer(str(FEW_STEPS)))
        return cst.Subscript(call, [cst.SubscriptElement(first_steps)])

    return _edit_calls(script, edit)


def with_generate_compiling(script: str) -> str:
    """Make transformers' `generate` compile its model on a CPU too, if its cache allows compiling."""

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        if not dotted(call.func).endswith(".generate"):
            return call
        given = [arg for arg in call.args if keyword_of(arg) == "compile_config"]
        config = source_of(given[0].value) if given else NEW_COMPILE_CONFIG
        value = cst.parse_expression(COMPILE_CONFIG.format(config=config))
        if given:
            return call.with_deep_changes(given[0], value=value)
        return call.with_changes(args=[*call.args, keyword_argument("compile_config", value)])

    return _edit_calls(script, edit) if "transformers" in script else script


def with_small_configs(script: str) -> str:
    """Give each transformers model config in the script the sizes of a tiny model."""

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        if not CONFIG.search(dotted(call.func)) or any(arg.star for arg in call.args):
            return call
        sizes = dict(SMALL_CONFIG)
        given = [
            with_value(arg, str(sizes.pop(keyword_of(arg)))) if keyword_of(arg) in sizes else arg
            for arg in call.args
        ]
        added = [keyword_argument(name, str(size)) for name, size in sizes.items()]
        return call.with_changes(args=[*given, *added])

    return _edit_calls(script, edit) if "transformers" in script else script


def with_export_as_a_module(script: str) -> str:
    """Replace calls of `torch.export(...)`, which was once a function, with `torch.export.export(...)`."""
    names = {"torch.export"}
    if re.search(r"from torch import .*\bexport\b", script):
        names.add("export")

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        if dotted(call.func) not in names:
            return call
        return call.with_changes(func=cst.Attribute(call.func, cst.Name("export")))

    return _edit_calls(script, edit)


def _edit_calls(script: str, edit: Callable[[cst.Call, Position], cst.BaseExpression]) -> str:
    return edit_script(script, lambda node, end: edit(node, end) if isinstance(node, cst.Call) else node)


def _blocks_around(tree: ast.Module, line: int) -> Iterator[list[ast.stmt]]:
    """Yield the blocks of statements that hold this line, from the innermost out to its function's body."""
    nodes = [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.stmt) and spans(node, line))]
    for node in reversed(nodes):
        blocks = (getattr(node, field, []) for field in ("body", "orelse", "finalbody"))
        yield from (block for block in blocks if any(spans(statement, line) for statement in block))
        if isinstance(node, ast.FunctionDef):
            return


def _commented_out(script: str, statements: list[ast.stmt]) -> str:
    lines = script.split("\n")
    for statement in statements:
        margin = lines[statement.lineno - 1][: statement.col_offset]
        if margin.strip():  # the statement shares its line with another
            return script
        for index in range(statement.lineno - 1, last_line(statement)):
            start = "pass  " if index == statement.lineno - 1 else ""
            lines[index] = f"{margin}{start}# {lines[index].removeprefix(margin)}"
    return "\n".join(lines)


def missing_package(run: Run | None) -> str | None:
    """Return the top-level package whose failed import ended the run. A missing submodule doesn't count."""
    error = run.error if run else None
    if not error or error.type != "ModuleNotFoundError":
        return None
    # An import that fails inside a compiled call counts only for ONNX export, which imports extra packages.
    if error.call is not None and not (run and "onnx" in run.backends):
        return None
    named = re.fullmatch(r"No module named '(\w{1,60})'", error.message, re.ASCII)
    return named[1] if named else None


def without_import(script: str, package: str) -> str | None:
    """Replace each unused import of `package` with `pass`, as scripts cut from a program often have some.

    Return None if the script uses the package, doesn't import it, or can't be edited.
    """
    try:
        nodes = list(ast.walk(parse_python(script)))
    except PARSE_ERRORS as error:
        log.warning("a script keeps its import of %s: %s", package, error)
        return None
    used = {"*", *(node.id for node in nodes if isinstance(node, ast.Name))}
    imports = [
        node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom) and package in _packages(node)
    ]
    for node in imports:
        bound = {(alias.asname or alias.name).partition(".")[0] for alias in node.names}
        if bound & used or len(_packages(node)) > 1:
            return None
    remaining = index_by_end(script, imports)
    note = cst.TrailingWhitespace(cst.SimpleWhitespace("  "), cst.Comment(f"# was an import of {package}"))

    def edit(node: cst.CSTNode, end: Position) -> cst.CSTNode | cst.FlattenSentinel[cst.CSTNode]:
        if isinstance(node, cst.SimpleStatementLine) and len(node.body) == 1 and end in remaining:
            del remaining[end]
            blank_lines = [cst.EmptyLine(indent=False)] * line_breaks(node.body[0])
            line = node.with_changes(body=[cst.Pass()], trailing_whitespace=note)
            return cst.FlattenSentinel([line, *blank_lines])
        return node

    edited = edit_script(script, edit)
    return None if remaining or edited == script else edited


def _packages(node: ast.Import | ast.ImportFrom) -> set[str]:
    modules = (
        [node.module or ""] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
    )
    return {module.partition(".")[0] for module in modules}
