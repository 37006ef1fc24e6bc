"""Adds what a script needs to run, where there is no doubt about it: imports, and the call of its test.

The imports that people leave out because everybody knows them.

Gives a script the arguments, and its own variables, that the post runs it with.
"""

import ast
import re
import shlex
from dataclasses import dataclass, field, replace

from bot.reading.environment import ASSIGNMENT, LONGEST_COMMAND, is_cure
from bot.reading.snippets.syntax import analyse, parse, without_comments
from bot.reading.snippets.usage import (
    Usage,
    effective_lines,
    has_entry_point,
    references_in,
    undefined_in_reach,
    usage_of,
)
from workers.settings import REFUSED, is_allowed

MODULES = """
    accelerate argparse collections contextlib copy dataclasses diffusers einops enum functools gc inspect io
    itertools json logging math numpy operator os pickle pytest random re sys tempfile threading time torch
    torchvision traceback transformers triton types typing unittest warnings weakref
"""
ALIASES = {
    "F": "torch.nn.functional",
    "dist": "torch.distributed",
    "dynamo": "torch._dynamo",
    "fwAD": "torch.autograd.forward_ad",
    "inductor_config": "torch._inductor.config",
    "np": "numpy",
    "pytree": "torch.utils._pytree",
    "tl": "triton.language",
}
MEMBERS = {
    "accelerate": "Accelerator",
    "collections": "OrderedDict defaultdict deque namedtuple",
    "contextlib": "contextmanager nullcontext",
    "copy": "deepcopy",
    "dataclasses": "dataclass",
    "diffusers": "AutoencoderKL UNet2DConditionModel UNet2DModel",
    "einops": "rearrange",
    "enum": "Enum IntEnum",
    "functools": "lru_cache partial wraps",
    "torch": "Tensor nn optim",
    "torch._dynamo.testing": "CompileCounter CompileCounterWithBackend EagerAndRecordGraphs same",
    "torch.export": "Dim",
    "torch.fx.experimental.proxy_tensor": "make_fx",
    "torch.nn.attention.flex_attention": "create_block_mask flex_attention",
    "torch.testing": "assert_close",
    "torch.testing._internal.common_utils": "TestCase parametrize",
    "torch.utils.checkpoint": "checkpoint",
    "torch.utils.data": "DataLoader Dataset TensorDataset",
    "tqdm": "tqdm",
    "typing": "Any Callable Dict Iterable List NamedTuple Optional Sequence Tuple Union",
}
IMPORTS = {
    **{name: f"import {name}" for name in MODULES.split()},
    **{alias: f"import {module} as {alias}" for alias, module in ALIASES.items()},
    **{name: f"from {module} import {name}" for module, names in MEMBERS.items() for name in names.split()},
}
FAMILIES = {
    "diffusers": re.compile(r"(?:AutoPipelineFor\w+|(?:Stable)?Diffusion\w*Pipeline|Flux\w*Pipeline)"),
    "transformers": re.compile(r"Auto(?:Config|Tokenizer|Processor|Model(?:For\w+)?)"),
}
# PyTorch's own tests import these at the top of the file. `import torch` doesn't.
SUBMODULES = re.compile(r"\btorch\._dynamo\.(?:testing|test_case)(?=\.)")
# These are also common names for a variable, so they count only in the use that the import allows.
USES = {
    "F": r"\bF\.[a-z]",
    "dist": r"\bdist\.(?:init_|all_|get_|is_)",
    "same": r"(?<![.\w])same\(",
    "tqdm": r"(?<![.\w])tqdm\(",
    "checkpoint": r"(?<![.\w])checkpoint\(",
}


def import_for(name: str, code: str) -> str | None:
    if name in USES and not re.search(USES[name], code):
        return None
    if IMPORTS.get(name) == f"import {name}" and f"{name}." not in code:
        return None
    family = next((module for module, pattern in FAMILIES.items() if pattern.fullmatch(name)), None)
    return f"from {family} import {name}" if family else IMPORTS.get(name)


ANY_DEVICE = '"cuda" if torch.cuda.is_available() else "cpu"'
# What Inductor's test classes add to TestCase.
TEST_CASE_MEMBERS = {
    "device": ANY_DEVICE,
    "common": (
        "lambda self, f, inputs, **options: self.assertEqual("
        "*(g(*copy.deepcopy(inputs)) for g in (torch.compile(f), f)), "
        'atol=options.get("atol"), rtol=options.get("rtol"))'
    ),
}
SKIPS = re.compile(r"\s*@(?:\w+\.)*(?:skip|requires|only)\w*(?:\(.*\))?\s*")


@dataclass(frozen=True)
class Script:
    code: str
    repairs: list[str] = field(default_factory=list)
    undefined_names: list[str] = field(default_factory=list)
    syntax_error: str | None = None
    compiles: bool = False  # somewhere, whether or not that is reached
    runs_compiler: bool = False
    unused: frozenset[str] = frozenset()  # the top-level definitions that nothing reaches
    effective_code: str = ""  # without those, comments and docstrings

    @property
    def is_runnable(self) -> bool:
        return not self.undefined_names and not self.syntax_error

    @property
    def is_repro(self) -> bool:
        """Whether it can be run, and compiles something then."""
        return self.is_runnable and self.runs_compiler


def complete(code: str, repairs: list[str]) -> Script:
    code, repairs = _without_unknown_skips(code, repairs)
    tree, written = parse(code), usage_of(code)
    compiles = has_entry_point(references_in(code))
    if isinstance(tree, str) or written is None:
        return Script(
            code + "\n",
            repairs,
            syntax_error=str(tree),
            compiles=compiles,
            effective_code=without_comments(code),
        )
    calls, arguments = _missing_calls(written, compiles)
    if calls:
        code = "\n".join([code, "", "", *calls])
    usage = usage_of(code) or written
    undefined = undefined_in_reach(code)
    bare = without_comments(code) if undefined else ""
    imports = {name: line for name in undefined if (line := import_for(name, bare))}
    submodules = {name for reference in usage.references for name in SUBMODULES.findall(reference)}
    imports |= {name: f"import {name}" for name in sorted(submodules) if not _is_imported(name, tree)}
    lines = code.split("\n")
    if imports:
        position = first_free_line(tree)
        lines[position:position] = [*sorted(imports.values(), key=lambda line: (line[0] == "f", line)), ""]
    added = [f"Added the missing import: {line}" for line in imports.values()]
    added += [f"Added a call, since nothing made it: {call.splitlines()[-1].strip()}" for call in calls]
    return Script(
        code="\n".join(lines) + "\n",
        repairs=repairs + added,
        undefined_names=[name for name in undefined if name not in imports] + arguments,
        syntax_error=analyse(code).error,
        compiles=compiles,
        runs_compiler=usage.runs_compiler,
        unused=usage.unused,
        effective_code="\n".join(effective_lines(code, usage.unused)),
    )


def _without_unknown_skips(code: str, repairs: list[str]) -> tuple[str, list[str]]:
    """A test's conditions for running are defined at the top of a file that wasn't pasted."""
    lines = code.split("\n")
    skips = [line for line in lines if SKIPS.fullmatch(line)]
    unknown = {name for name in analyse(code).undefined if not import_for(name, code)} if skips else set()
    gone = [line for line in skips if unknown & set(re.findall(r"\w+", line))]
    told = [f"Left out a condition that isn't defined: {line.strip()}" for line in gone]
    return "\n".join(line for line in lines if line not in gone), repairs + told


def _is_imported(module: str, tree: ast.Module) -> bool:
    return any(
        module in ast.unparse(node) or module.rpartition(".")[2] in [alias.name for alias in node.names]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    )


def first_free_line(tree: ast.Module) -> int:
    """Imports go after `from __future__`, and after the settings that torch reads as it loads."""
    position = 0
    for node in tree.body:
        match node:
            case ast.ImportFrom(module="__future__") | ast.Import(names=[ast.alias(name="os")]):
                position = node.end_lineno or position
            case ast.Expr(value=ast.Constant()):
                position = node.end_lineno or position
            case ast.Assign(
                targets=[ast.Subscript(value=ast.Attribute(attr="environ"))], value=ast.Constant()
            ) if any(
                isinstance(earlier, ast.Import) for earlier in tree.body[:3] if earlier.lineno <= position
            ):
                position = node.end_lineno or position
            case _:
                break
    return position


def _missing_calls(usage: Usage, compiles: bool) -> tuple[list[str], list[str]]:
    """The calls that make the script compile something, or else the arguments that such a call needs."""
    if usage.has_test_runner:
        return [], []
    outermost = [
        scope
        for scope in usage.uncalled
        if not any(scope in reach for other, reach in usage.uncalled.items() if other is not scope)
    ]
    calls: list[str] = []
    arguments: list[str] = []
    for scope in outermost:
        if isinstance(scope.node, ast.ClassDef):
            calls += _test_case_calls(scope.node)
        elif isinstance(scope.node, ast.FunctionDef):
            if call := _call_of(scope.node):
                calls.append(call)
            elif compiles and not scope.is_compiled:  # a decorator may fail with no call at all
                arguments = arguments or _required(scope.node)
    return (calls, []) if calls else ([], arguments)


def _required(function: ast.FunctionDef) -> list[str]:
    positional = [*function.args.posonlyargs, *function.args.args]
    keywords = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    required = positional[: len(positional) - len(function.args.defaults)]
    return [argument.arg for argument in required + [name for name, default in keywords if default is None]]


def _call_of(test: ast.FunctionDef) -> str | None:
    """With each of its parametrized values. A method cut from a test class gets a TestCase as `self`."""
    loops = [loop for decorator in test.decorator_list if (loop := _parametrized(decorator))]
    given = {name: name for names, _ in loops for name in names}
    inner = {node for part in ast.walk(test) if isinstance(part, ast.ClassDef) for node in ast.walk(part)}
    uses = [node for node in ast.walk(test) if getattr(node, "id", None) == "self" and node not in inner]
    members = [node.attr for node in ast.walk(test) if isinstance(node, ast.Attribute) and node.value in uses]
    if len(uses) == len(members) and (case := _test_case_with(members)):
        given["self"] = case
    given["device"] = given.get("device", ANY_DEVICE)  # as PyTorch's tests for each device get it
    required = _required(test)
    if not set(required) <= given.keys():
        return None
    lines = [f"for {', '.join(names)} in {values}:" for names, values in loops]
    lines.append(f"{test.name}({', '.join(given[name] for name in required)})")
    return "\n".join("    " * depth + line for depth, line in enumerate(lines))


def _test_case_with(members: list[str]) -> str | None:
    """Return code for a `self` that has these attributes, if they are those that PyTorch's tests have."""
    further = [name for name in dict.fromkeys(members) if not name.startswith("assert")]
    if not members:
        return "None"
    if not further:
        return "TestCase()"
    if not set(further) <= TEST_CASE_MEMBERS.keys():
        return None
    definitions = ", ".join(f'"{name}": {TEST_CASE_MEMBERS[name]}' for name in further)
    return f'type("Case", (TestCase,), {{{definitions}}})()'


def _parametrized(decorator: ast.expr) -> tuple[list[str], str] | None:
    """The names and the values of pytest's `parametrize`, or of PyTorch's."""
    match decorator:
        case ast.Call(
            func=ast.Name(id="parametrize") | ast.Attribute(attr="parametrize"),
            args=[ast.Constant() | ast.List() | ast.Tuple() as names, values, *_],
        ):
            if isinstance(values, ast.List | ast.Tuple):
                values = ast.List(list(map(_without_marks, values.elts)))
            if "param(" not in ast.unparse(values):
                return re.findall(r"\w+", ast.unparse(names)), ast.unparse(values)
    return None


def _without_marks(value: ast.expr) -> ast.expr:
    """What pytest's `param`, or PyTorch's `subtest`, holds."""
    match value:
        case ast.Call(
            func=ast.Name(id="param" | "subtest") | ast.Attribute(attr="param" | "subtest"), args=held
        ):
            return held[0] if len(held) == 1 else ast.Tuple(held)
    return value


def _test_case_calls(case: ast.ClassDef) -> list[str]:
    methods = [node for node in case.body if isinstance(node, ast.FunctionDef)]
    tests = [node.name for node in methods if node.name.startswith("test") and _required(node) == ["self"]]
    match case.bases:
        case [ast.Name(id="TestCase") | ast.Attribute(attr="TestCase")]:
            # Unlike unittest.main(), debug() lets the exception out.
            return [f'{case.name}("{name}").debug()' for name in tests]
        case [] if len(tests) == len(methods):
            return [f"{case.name}().{name}()" for name in tests]
    return []


RUNS_A_FILE = re.compile(r"(?:^|[\s`])(?:python[\d.]{0,5}|torchrun)\s[^`#|;&<>]{0,200}?\.py\b([^`#|;&<>]*)")
REDIRECTED_STREAM = re.compile(r"\s\d$")
READS_ARGUMENTS = re.compile(r"\bparse_(?:known_)?args\(\)|\bsys\.argv\b")


def invocations(text: str, script: Script) -> list[tuple[str, ...]]:
    """For each different command that isn't given as a fix, the statements that take its place."""
    lines = [line for line in text.replace("\\\n", " ").split("\n") if not line.startswith(("```", "~~~"))]
    found = [
        _statements(line, command, script.effective_code)
        for position, line in enumerate(lines)
        if len(line) <= LONGEST_COMMAND
        and (command := RUNS_A_FILE.search(line))
        and not is_cure(lines, position)
    ]
    return list(dict.fromkeys(found))


def as_invoked(script: Script, statements: tuple[str, ...]) -> Script:
    tree, lines = parse(script.code), script.code.split("\n")
    if isinstance(tree, str):
        return script
    position = first_free_line(tree)
    lines[position:position] = statements
    told = [f"Added, from the issue's command: {statement}" for statement in statements]
    return replace(script, code="\n".join(lines), repairs=script.repairs + told)


def _statements(line: str, command: re.Match[str], code: str) -> tuple[str, ...]:
    settings = {name: quoted.strip("\"'") for name, quoted in ASSIGNMENT.findall(line[: command.start() + 1])}
    statements = [
        f"import os; os.environ[{name!r}] = {value!r}"
        for name, value in settings.items()
        if re.search(f"[\"']{name}[\"']", code) and not (is_allowed(name, value) or REFUSED.search(name))
    ]
    # In a sentence, only backticks tell where a command ends.
    is_delimited = "`" in line or not re.search(
        "[a-z]{2} [a-z]{2}", line[: command.start() + 1].rpartition("$")[2]
    )
    given = REDIRECTED_STREAM.sub("", command[1]) if line[command.end() :].startswith(">") else command[1]
    try:
        arguments = shlex.split(given) if is_delimited and READS_ARGUMENTS.search(code) else []
    except ValueError:  # an open quote: these are words
        arguments = []
    return (*statements, *[f"import sys; sys.argv[1:] = {arguments!r}"] * bool(arguments))
