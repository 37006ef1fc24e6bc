"""Adds what a script needs to run, where there is no doubt about it.

That is a well-known import, the call of a function or test that nothing calls, and the arguments and
environment variables of the post's command. Other missing imports are left to the runner, which can look them
up in the installed torch.
"""

import ast
import re
import shlex
from dataclasses import dataclass, field, replace

from bot.reading.environment import ASSIGNMENT, LONGEST_COMMAND, is_given_as_fix, shell_lines
from bot.reading.snippets.syntax import analyse, parse, without_comments
from bot.reading.snippets.usage import (
    Usage,
    effective_lines,
    has_entry_point,
    references_in,
    undefined_in_reach,
    usage_of,
)
from workers.script.editing import insert_lines, last_line
from workers.settings import REFUSED, is_allowed

# The imports that people leave out because everybody knows them.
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
# Classes by the package that they come from: `StableDiffusionXLPipeline`, `AutoModelForCausalLM`.
FAMILIES = {
    "diffusers": re.compile(r"(?:AutoPipelineFor\w+|(?:Stable)?Diffusion\w*Pipeline|Flux\w*Pipeline)"),
    "transformers": re.compile(r"Auto(?:Config|Tokenizer|Processor|Model(?:For\w+)?)"),
}
# A submodule that needs its own import, as in `torch._dynamo.testing.same`. PyTorch's tests have that import
# at the top of their file.
SUBMODULES = re.compile(r"\btorch\._dynamo\.(?:testing|test_case)(?=\.)")
# These names are also common for variables, so each is imported only if it is used like this: `F.relu`.
USES = {
    "F": r"\bF\.[a-z]",
    "dist": r"\bdist\.(?:init_|all_|get_|is_)",
    "same": r"(?<![.\w])same\(",
    "tqdm": r"(?<![.\w])tqdm\(",
    "checkpoint": r"(?<![.\w])checkpoint\(",
}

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
# A decorator that skips a test under some condition: `@requires_cuda`, `@unittest.skipIf(...)`.
SKIPS = re.compile(r"\s*@(?:\w+\.)*(?:skip|requires|only)\w*(?:\(.*\))?\s*")

# A command that runs a Python file, capturing its arguments: `python repro.py --size 8`.
RUNS_A_FILE = re.compile(r"(?:^|[\s`])(?:python[\d.]{0,5}|torchrun)\s[^`#|;&<>]{0,200}?\.py\b([^`#|;&<>]*)")
# The stream's number that is left at the end of the arguments before `2>&1`.
REDIRECTED_STREAM = re.compile(r"\s\d$")
# Code that reads its command line: `parser.parse_args()`, `sys.argv`.
READS_ARGUMENTS = re.compile(r"\bparse_(?:known_)?args\(\)|\bsys\.argv\b")


def import_for(name: str, code: str) -> str | None:
    """Return the usual import statement for a name, or None if it has none or the code uses it otherwise."""
    if name in USES and not re.search(USES[name], code):
        return None
    if IMPORTS.get(name) == f"import {name}" and f"{name}." not in code:
        return None
    family = next((module for module, pattern in FAMILIES.items() if pattern.fullmatch(name)), None)
    return f"from {family} import {name}" if family else IMPORTS.get(name)


@dataclass(frozen=True)
class Script:
    """A script taken from a post, with the repairs made to it and what it still lacks."""

    code: str
    repairs: list[str] = field(default_factory=list)
    undefined_names: list[str] = field(default_factory=list)
    syntax_error: str | None = None
    compiles: bool = False  # it has a call of the compiler, which may never be reached
    runs_compiler: bool = False  # running it reaches the compiler
    unused: frozenset[str] = frozenset()  # the top-level definitions that nothing reaches
    effective_code: str = ""  # the code without unused definitions, comments and docstrings

    @property
    def is_runnable(self) -> bool:
        return not self.undefined_names and not self.syntax_error

    @property
    def is_repro(self) -> bool:
        """Whether the script can run, and reaches the compiler when it does."""
        return self.is_runnable and self.runs_compiler


def complete(code: str, repairs: list[str]) -> Script:
    """Add the missing imports and calls, drop undefined skip decorators, and analyse the result.

    `repairs` lists the earlier changes to the code.
    """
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
    completed = code
    if imports:
        ordered = sorted(imports.values(), key=lambda line: (line.startswith("from"), line))
        completed = insert_lines(code, _header_length(tree) + 1, *ordered, "")
    added = [f"Added the missing import: {line}" for line in imports.values()]
    added += [f"Added a call, since nothing made it: {call.splitlines()[-1].strip()}" for call in calls]
    return Script(
        code=completed + "\n",
        repairs=repairs + added,
        undefined_names=[name for name in undefined if name not in imports] + arguments,
        syntax_error=analyse(code).error,
        compiles=compiles,
        runs_compiler=usage.runs_compiler,
        unused=usage.unused,
        effective_code="\n".join(effective_lines(code, usage.unused)),
    )


def _without_unknown_skips(code: str, repairs: list[str]) -> tuple[str, list[str]]:
    """Remove skip decorators that use undefined names, which came from the top of the test's file."""
    lines = code.split("\n")
    skips = [line for line in lines if SKIPS.fullmatch(line)]
    unknown = {name for name in analyse(code).undefined if not import_for(name, code)} if skips else set()
    removed = [line for line in skips if unknown & set(re.findall(r"\w+", line))]
    notes = [f"Left out a condition that isn't defined: {line.strip()}" for line in removed]
    return "\n".join(line for line in lines if line not in removed), repairs + notes


def _is_imported(module: str, tree: ast.Module) -> bool:
    return any(
        module in ast.unparse(node) or module.rpartition(".")[2] in [alias.name for alias in node.names]
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
    )


def _header_length(tree: ast.Module) -> int:
    """Return how many lines must stay above added imports.

    Those are the docstring, `from __future__`, and environment variables, which torch reads on import.
    """
    length = 0
    for node in tree.body:
        imports_so_far = [
            top for top in tree.body[:3] if isinstance(top, ast.Import) and top.lineno <= length
        ]
        match node:
            case (
                ast.ImportFrom(module="__future__")
                | ast.Import(names=[ast.alias(name="os")])
                | ast.Expr(value=ast.Constant())
            ):
                length = last_line(node)
            case ast.Assign([ast.Subscript(ast.Attribute(attr="environ"))], ast.Constant()) if imports_so_far:
                length = last_line(node)
            case _:
                break
    return length


def _missing_calls(usage: Usage, compiles: bool) -> tuple[list[str], list[str]]:
    """Return the calls to append so that the script's uncalled functions and tests run.

    If no call can be written, the second list names the arguments that one would need.
    """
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
            elif compiles and not scope.is_compiled:  # a compile decorator can fail without any call
                arguments = arguments or _required_parameters(scope.node)
    return (calls, []) if calls else ([], arguments)


def _required_parameters(function: ast.FunctionDef) -> list[str]:
    positional = [*function.args.posonlyargs, *function.args.args]
    keywords = zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)
    required = positional[: len(positional) - len(function.args.defaults)]
    return [argument.arg for argument in required + [name for name, default in keywords if default is None]]


def _call_of(test: ast.FunctionDef) -> str | None:
    """Return code that calls the function with each of its parametrized values, or None if it needs more.

    A method that was cut out of a test class gets a TestCase as `self`.
    """
    loops = [loop for decorator in test.decorator_list if (loop := _parametrized(decorator))]
    given = {name: name for names, _ in loops for name in names}
    inner = {node for part in ast.walk(test) if isinstance(part, ast.ClassDef) for node in ast.walk(part)}
    uses = [node for node in ast.walk(test) if getattr(node, "id", None) == "self" and node not in inner]
    members = [node.attr for node in ast.walk(test) if isinstance(node, ast.Attribute) and node.value in uses]
    if len(uses) == len(members) and (case := _test_case_with(members)):
        given["self"] = case
    given.setdefault("device", ANY_DEVICE)  # PyTorch's device-generic tests take this argument
    required = _required_parameters(test)
    if not set(required) <= given.keys():
        return None
    lines = [f"for {', '.join(names)} in {values}:" for names, values in loops]
    lines.append(f"{test.name}({', '.join(given[name] for name in required)})")
    return "\n".join("    " * depth + line for depth, line in enumerate(lines))


def _test_case_with(members: list[str]) -> str | None:
    """Return code for a `self` with these attributes, or None if we can't imitate one of them."""
    extra = [name for name in dict.fromkeys(members) if not name.startswith("assert")]
    if not members:
        return "None"
    if not extra:
        return "TestCase()"
    if not set(extra) <= TEST_CASE_MEMBERS.keys():
        return None
    definitions = ", ".join(f'"{name}": {TEST_CASE_MEMBERS[name]}' for name in extra)
    return f'type("Case", (TestCase,), {{{definitions}}})()'


def _parametrized(decorator: ast.expr) -> tuple[list[str], str] | None:
    """Return the names and the values of a `parametrize` decorator, pytest's or PyTorch's."""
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
    """Return the value inside pytest's `param(...)` or PyTorch's `subtest(...)`."""
    match value:
        case ast.Call(
            func=ast.Name(id="param" | "subtest") | ast.Attribute(attr="param" | "subtest"), args=contents
        ):
            return contents[0] if len(contents) == 1 else ast.Tuple(contents)
    return value


def _test_case_calls(case: ast.ClassDef) -> list[str]:
    """Return a call for each test method of a test class."""
    methods = [node for node in case.body if isinstance(node, ast.FunctionDef)]
    tests = [
        node.name
        for node in methods
        if node.name.startswith("test") and _required_parameters(node) == ["self"]
    ]
    match case.bases:
        case [ast.Name(id="TestCase") | ast.Attribute(attr="TestCase")]:
            # Unlike unittest.main(), debug() lets the exception out.
            return [f'{case.name}("{name}").debug()' for name in tests]
        case [] if len(tests) == len(methods):
            return [f"{case.name}().{name}()" for name in tests]
    return []


def invocations(text: str, script: Script) -> list[tuple[str, ...]]:
    """For each distinct command in the text that runs a Python file, return statements that imitate it.

    The statements set `sys.argv` and `os.environ`, and there are none if the script reads neither. Commands
    that are given as a fix are skipped.
    """
    lines = shell_lines(text)
    found = [
        _statements_for(line, command, script.effective_code)
        for position, line in enumerate(lines)
        if len(line) <= LONGEST_COMMAND
        and (command := RUNS_A_FILE.search(line))
        and not is_given_as_fix(lines, position)
    ]
    return list(dict.fromkeys(found))


def as_invoked(script: Script, statements: tuple[str, ...]) -> Script:
    """Insert the statements from `invocations` at the top of the script."""
    tree = parse(script.code)
    if isinstance(tree, str):
        return script
    code = insert_lines(script.code, _header_length(tree) + 1, *statements)
    notes = [f"Added, from the issue's command: {statement}" for statement in statements]
    return replace(script, code=code, repairs=script.repairs + notes)


def _statements_for(line: str, command: re.Match[str], code: str) -> tuple[str, ...]:
    """Return statements that set the command's arguments and variables, where the code reads them.

    Variables that the runner sets itself, or refuses, are left out.
    """
    before = line[: command.start() + 1]
    settings = {name: quoted.strip("\"'") for name, quoted in ASSIGNMENT.findall(before)}
    statements = [
        f"import os; os.environ[{name!r}] = {value!r}"
        for name, value in settings.items()
        if re.search(f"[\"']{name}[\"']", code) and not (is_allowed(name, value) or REFUSED.search(name))
    ]
    # In a sentence, only backticks tell where a command ends.
    is_in_a_sentence = re.search("[a-z]{2} [a-z]{2}", before.rpartition("$")[2])
    is_delimited = "`" in line or not is_in_a_sentence
    given = REDIRECTED_STREAM.sub("", command[1]) if line[command.end() :].startswith(">") else command[1]
    try:
        arguments = shlex.split(given) if is_delimited and READS_ARGUMENTS.search(code) else []
    except ValueError:  # an unclosed quote means that this is prose
        arguments = []
    if arguments:
        statements.append(f"import sys; sys.argv[1:] = {arguments!r}")
    return tuple(statements)
