"""Edits that get a script past what only the reporter has: files, downloads, inputs, memory and time.

But for `with_line`, each keeps every line in its place, and changes nothing where it doesn't apply.

Removes the unused import of a missing package, which a script cut from a larger program often has.
"""

import ast
import logging
import re
from collections.abc import Callable, Iterator

import libcst as cst

from workers.schema.observation import Run
from workers.schema.triage import DescribedTensor
from workers.script.editing import (
    PARSE_ERRORS,
    Position,
    by_end,
    dotted,
    edit_script,
    line_breaks,
    parses,
    replace_expression,
)

log = logging.getLogger(__name__)

NO_DOWNLOAD = {"weights": "None", "weights_backbone": "None", "pretrained": "False"}
PICTURE = DescribedTensor(shape=(3, 224, 224), dtype="uint8")
# What stands for a function's result, by the end of the function's name.
READERS = {
    "Image.open": '{module}.linear_gradient("L").convert("RGB")',
    "read_image": "{picture}",
    "decode_image": "{picture}",
    "imread": "{picture}.permute(1, 2, 0).contiguous().numpy()",
    "np.load": "{tensor}.numpy()",
    "numpy.load": "{tensor}.numpy()",
    "torch.load": "{tensor}",
}
# transformers maps these names to each model's own.
SMALL_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
}
CONFIG = re.compile(r"(?:^|\.)(?!Auto|Generation|Compile|Lora|BitsAndBytes|TorchAo)[A-Z]\w*Config$")
# torchvision's data sets of labelled pictures, each with the size of a picture.
DATA_SETS = {
    "MNIST": (1, 28, 28),
    "FashionMNIST": (1, 28, 28),
    "CIFAR10": (3, 32, 32),
    "CIFAR100": (3, 32, 32),
    "ImageFolder": (3, 224, 224),
    "ImageNet": (3, 224, 224),
}
MADE_UP_PICTURES = 256
# Dynamo makes a size dynamic at its second value, and the third step runs what it has compiled then.
FEW_STEPS = 3
# transformers compiles `generate` by itself only on a GPU, unless this attribute is set.
COMPILE_CONFIG = '(lambda c: setattr(c, "_compile_all_devices", True) or c)({config})'
NEW_COMPILE_CONFIG = '__import__("transformers").CompileConfig()'
COMMENTED = re.compile(r"(?P<margin>\s*)# ?(?P<code>\S.*)")
NO_SPACE = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))


def code_for(tensor: DescribedTensor) -> str:
    """Return an expression for such a tensor. Its integers are 0 and 1, which index almost anything."""
    if "float" not in tensor.dtype:
        return f"torch.randint(0, 2, {tensor.shape}, dtype=torch.{tensor.dtype})"
    return (
        f"torch.randn({tensor.shape}{'' if tensor.dtype == 'float32' else f', dtype=torch.{tensor.dtype}'})"
    )


def with_line(script: str, line: int, code: str) -> str:
    lines = script.split("\n")
    return "\n".join([*lines[: line - 1], code, *lines[line - 1 :]])


def with_line_uncommented(script: str, line: int) -> str:
    lines = script.split("\n")
    lines[line - 1] = COMMENTED.sub(r"\g<margin>\g<code>", lines[line - 1], count=1)
    return "\n".join(_without_the_replaced(lines, line - 1))


def _without_the_replaced(lines: list[str], index: int) -> list[str]:
    """Of two neighbours that assign one name, the comment was the other's alternative."""
    target, equals, _ = lines[index].partition(" = ")
    for neighbour in (index - 1, index + 1):
        other = lines[neighbour] if 0 <= neighbour < len(lines) else ""
        is_a_wrapper = re.search(rf"compile\({re.escape(target.strip())}[,)]", lines[index])
        if equals and not is_a_wrapper and other.startswith(f"{target} = ") and parses(other.strip()):
            margin = other[: len(other) - len(other.lstrip())]
            return [*lines[:neighbour], f"{margin}# {other.strip()}", *lines[neighbour + 1 :]]
    return lines


def with_random_weights(script: str) -> str:
    """Turn off `weights=` and `pretrained=` in each call of a model's builder."""

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        def turned_off(argument: cst.Arg) -> cst.Arg:
            name, value = argument.keyword.value if argument.keyword else "", argument.value
            is_a_choice = isinstance(value, cst.SimpleString) or re.search(
                r"^True$|_Weights\.", dotted(value)
            )
            if name in NO_DOWNLOAD and is_a_choice:
                return argument.with_changes(value=replace_expression(value, NO_DOWNLOAD[name]))
            return argument

        call = call.with_changes(args=list(map(turned_off, call.args)))
        return _without_torch_hub(call)

    return _edit_calls(script, edit)


def _without_torch_hub(call: cst.Call) -> cst.Call:
    """Build a model of pytorch/vision with the installed torchvision, which needs no download."""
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
    """Skip the statement on this line and all that use what it made, if they lead to `load_state_dict`."""
    for block in _blocks_around(ast.parse(script), line):
        made: set[str] = set()
        skipped = []
        for statement in block:
            names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
            if _has(statement, line) or made & {name.id for name in names}:
                skipped.append(statement)
                made |= {name.id for name in names if isinstance(name.ctx, ast.Store)}
        if any("load_state_dict" in ast.unparse(statement) for statement in skipped):
            return _commented_out(script, skipped)
    return script


def with_made_up_file(script: str, line: int, tensor: str) -> str:
    """Replace the reading of a picture, a data set, an array or a tensor. `tensor` is code, or empty."""
    statement = next(
        (node for block in _blocks_around(ast.parse(script), line) for node in block if _has(node, line)),
        None,
    )

    def edit(call: cst.Call, end: Position) -> cst.BaseExpression:
        name = dotted(call.func)
        if size := DATA_SETS.get(name.rpartition(".")[2]):
            return _as_fake_data(call, size)  # its other splits are missing too
        code = next((code for ending, code in READERS.items() if name.endswith(ending)), None)
        if not (code and statement and _has(statement, end[0])) or ("{tensor}" in code and not tensor):
            return call
        module = name.rpartition(".")[0]
        return replace_expression(call, code.format(module=module, picture=code_for(PICTURE), tensor=tensor))

    return _edit_calls(script, edit)


def _as_fake_data(call: cst.Call, size: tuple[int, int, int]) -> cst.BaseExpression:
    kept = [each for each in call.args if each.keyword and each.keyword.value.endswith("transform")]
    fake = cst.parse_expression(f'__import__("torchvision").datasets.FakeData({MADE_UP_PICTURES}, {size})')
    assert isinstance(fake, cst.Call)
    transforms = [cst.Arg(each.value, each.keyword, NO_SPACE) for each in kept]
    return replace_expression(call, fake.with_changes(args=[*fake.args, *transforms]))


def with_fewer_steps(script: str) -> str:
    """Cut short each outer loop over a `range`, but for those of a class, which build or run a model."""
    pending: list[ast.AST] = [ast.parse(script)]
    ranges = []
    while pending:
        node = pending.pop()
        if isinstance(node, ast.For):
            ranges += [each for each in ast.walk(node.iter) if isinstance(each, ast.Call)]
        elif not isinstance(node, ast.ClassDef):
            pending += ast.iter_child_nodes(node)
    ends = by_end(script, ranges)

    def edit(call: cst.Call, end: Position) -> cst.BaseExpression:
        if end not in ends or dotted(call.func) != "range":
            return call
        first_steps = cst.Slice(None, cst.Integer(str(FEW_STEPS)))
        return cst.Subscript(call, [cst.SubscriptElement(first_steps)])

    return _edit_calls(script, edit)


def with_generate_compiling(script: str) -> str:
    """Let each `generate` of transformers compile its model on any device, if its cache allows that."""

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        if not dotted(call.func).endswith(".generate"):
            return call
        given = [each for each in call.args if each.keyword and each.keyword.value == "compile_config"]
        config = cst.Module([]).code_for_node(given[0].value) if given else NEW_COMPILE_CONFIG
        value = cst.parse_expression(COMPILE_CONFIG.format(config=config))
        if given:
            return call.with_deep_changes(given[0], value=value)
        return call.with_changes(args=[*call.args, cst.Arg(value, cst.Name("compile_config"), NO_SPACE)])

    return _edit_calls(script, edit) if "transformers" in script else script


def with_small_configs(script: str) -> str:
    """Give each model's config of transformers the sizes of a tiny model."""

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        if not CONFIG.search(dotted(call.func)) or any(each.star for each in call.args):
            return call
        sizes = dict(SMALL_CONFIG)
        given = [
            each.with_changes(value=replace_expression(each.value, str(sizes.pop(each.keyword.value))))
            if each.keyword and each.keyword.value in sizes
            else each
            for each in call.args
        ]
        added = [cst.Arg(cst.Integer(str(size)), cst.Name(name), NO_SPACE) for name, size in sizes.items()]
        return call.with_changes(args=[*given, *added])

    return _edit_calls(script, edit) if "transformers" in script else script


def with_export_as_a_module(script: str) -> str:
    """Call `torch.export.export`, where the script was written when `torch.export` was the function."""
    names = {"torch.export", *(["export"] if re.search(r"from torch import .*\bexport\b", script) else [])}

    def edit(call: cst.Call, _: Position) -> cst.BaseExpression:
        if dotted(call.func) not in names:
            return call
        return call.with_changes(func=cst.Attribute(call.func, cst.Name("export")))

    return _edit_calls(script, edit)


def _edit_calls(script: str, edit: Callable[[cst.Call, Position], cst.BaseExpression]) -> str:
    return edit_script(script, lambda node, end: edit(node, end) if isinstance(node, cst.Call) else node)


def _blocks_around(tree: ast.Module, line: int) -> Iterator[list[ast.stmt]]:
    """Yield the lists of statements that hold this line, from the innermost to its function's own."""
    nodes = [tree, *(node for node in ast.walk(tree) if isinstance(node, ast.stmt) and _has(node, line))]
    for node in reversed(nodes):
        blocks = (getattr(node, field, []) for field in ("body", "orelse", "finalbody"))
        yield from (block for block in blocks if any(_has(statement, line) for statement in block))
        if isinstance(node, ast.FunctionDef):
            return


def _commented_out(script: str, statements: list[ast.stmt]) -> str:
    lines = script.split("\n")
    for statement in statements:
        margin = lines[statement.lineno - 1][: statement.col_offset]
        if margin.strip():  # it shares its line with another statement
            return script
        for index in range(statement.lineno - 1, _last_line(statement)):
            start = "pass  " if index == statement.lineno - 1 else ""
            lines[index] = f"{margin}{start}# {lines[index].removeprefix(margin)}"
    return "\n".join(lines)


def _has(statement: ast.stmt, line: int) -> bool:
    return statement.lineno <= line <= _last_line(statement)


def _last_line(statement: ast.stmt) -> int:
    return statement.end_lineno or statement.lineno


def missing_package(run: Run | None) -> str | None:
    """The package whose import ended the run. A missing module of a package that is here doesn't count."""
    error = run.error if run else None
    if not error or error.type != "ModuleNotFoundError":
        return None
    # Within a compiled call only the ONNX exporter imports a package of its own.
    if error.call is not None and not (run and "onnx" in run.backends):
        return None
    named = re.fullmatch(r"No module named '(\w{1,60})'", error.message, re.ASCII)
    return named[1] if named else None


def without_import(script: str, package: str) -> str | None:
    """Replace each import of `package` with `pass`. None if the script needs it, or can't be edited."""
    try:
        nodes = list(ast.walk(ast.parse(script)))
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
    remaining = by_end(script, imports)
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
