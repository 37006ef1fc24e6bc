"""Turns an exception into plain data: the facts by which the runner tells one bug from another."""

from __future__ import annotations

import linecache
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Iterable, Sequence

from repro_templates.harness.request import NAME_LENGTH, TEXT_LENGTH, WHEELS_FOLDER, Json, project_root

# From 2.7 on, torch adds a hint from one of these lists to each graph break. The first match counts.
HINTS = {"DYNAMO_BUG": "bug", "SUPPORTABLE": "supportable", "FUNDAMENTAL": "fundamental"}
EXPLANATION = re.compile(r"^\s*Explanation: (.+)", re.MULTILINE)
SETTING = re.compile(
    r"\b(torch\.(?:_dynamo\.|_inductor\.|_functorch\.|fx\.experimental\._)config(?:\.[a-z_][a-z_0-9]{0,50}){1,2})"
    r"(?:`? ?(?:=|to) ?`?(True|False))?"
)
# torch suggests these settings with every error, but they only hide it or log more.
NO_REMEDY = re.compile(r"\.(suppress_errors|verbose|log_level|disable)$")
MOST_SETTINGS = 3
# The compiler wraps errors in these classes. Which one it uses changes from release to release.
BACKEND_WRAPPERS = {
    "BackendCompilerFailed",
    "InductorError",
    "LoweringException",
    "SubgraphLoweringException",
}
WRAPPERS = {*BACKEND_WRAPPERS, "InternalTorchDynamoError"}
TRACING = re.compile(r"/torch/(_dynamo/(convert_frame|symbolic_convert)|_?export/|onnx/_internal/)")
CHECKING_INPUTS = "/torch/export/_unlift.py"  # checks an exported program's inputs on each call
GENERATED = re.compile(r"/torch/(_inductor/|_functorch/_?aot_autograd)|/torchinductor_")
COLOUR_CODE = re.compile(r"\x1b\[[0-9;]*m")
# Extracts the package from a file's path. A project's module counts as a package too.
PACKAGE = re.compile(rf"(?:-packages|{WHEELS_FOLDER}/\d+|^{project_root()}(?:/src)?)/(\w{{1,50}})(?:/|\.py$)")
HARNESS = str(Path(__file__).parent)
STAND_INS = str(Path(__file__).parents[1] / "models")


def advice_in(text: str) -> Json:
    """Return the explanation, the hint and the suggested settings in one of torch's error messages."""
    lists = sys.modules.get("torch._dynamo.graph_break_hints")
    hints = [hint for name, hint in HINTS.items() if any(each in text for each in getattr(lists, name, ()))]
    explanation = EXPLANATION.search(text)
    named = [(name, value) for name, value in SETTING.findall(text) if not NO_REMEDY.search(name)]
    settings = {name: {"True": True, "False": False}.get(value) for name, value in named[:MOST_SETTINGS]}
    return {
        "explanation": explanation[1].strip()[:NAME_LENGTH] if explanation else None,
        "hint": hints[0] if hints else None,
        "settings": settings,
    }


def describe_error(
    error: BaseException,
    script: str,
    callers: Sequence[traceback.FrameSummary] = (),
    *,
    compiled: bool = False,
) -> Json:
    """Return the fields of an `Error`. `callers` are the script's frames above it, outermost first."""
    chain = unwrap(error)
    frames = traceback.extract_tb(error.__traceback__)
    root_frames = traceback.extract_tb(chain[-1].__traceback__) or frames
    stage = _stage(chain, [frame.filename for frame in [*frames, *root_frames]], compiled)
    if any(frame.name == "_noting_refusal" and HARNESS in frame.filename for frame in frames):
        stage = "dynamo"  # torch.compile itself raised, before any call
    # A backend fails on a whole graph, so the line that Dynamo had reached says nothing.
    traced = _traced_frames(chain) if stage == "dynamo" else []
    own = [frame for frame in [*callers, *frames, *traced] if frame.filename == script]
    lines = [frame.lineno for frame in own]
    calling = callers or [frame for frame in frames if frame.filename == script]
    library = [frame for frame in traced if frame.filename != script and "/torch/" not in frame.filename]
    return {
        "stage": stage,
        "chain": [type(link).__name__[:NAME_LENGTH] for link in chain] + _stand_in_marker(traced),
        "is_the_compilers": _is_raised_by_compiler(error, chain, script),
        "message": printable(str(chain[-1]))[:TEXT_LENGTH],
        "script_line": lines[0] if lines else None,
        "user_line": lines[-1] if lines else None,
        "calling_line": calling[-1].lineno if calling else None,
        "script_lines": list(dict.fromkeys(lines))[-20:],
        "causes": [type(cause).__name__[:NAME_LENGTH] for cause in _causes(chain[-1])],
        "user_code": linecache.getline(script, lines[-1] or 0).strip()[:NAME_LENGTH] if lines else None,
        "user_function": own[-1].name[:NAME_LENGTH] if own else None,
        "library_function": library[-1].name[:NAME_LENGTH] if library else None,
        "library_code": (library[-1].line or "")[:NAME_LENGTH] if library else None,
        "library_callers": [frame.name[:NAME_LENGTH] for frame in library[-11:-1]],
        "libraries": list(dict.fromkeys(_packages([*frames, *traced][::-1])))[:10],
        "traced_packages": _packages(library[::-1])[:10],
        "place": traced_line(traced, script),
        "advice": advice_in(printable(str(chain[-1]))),
        "raised_in": root_frames[-1].name[:NAME_LENGTH] if root_frames else None,
        "frames": _torch_frames([*frames, *root_frames][::-1]),
        "traceback": _format(error, [*callers, *frames]),
    }


def _stand_in_marker(traced: list[traceback.FrameSummary]) -> list[str]:
    """Return ["NoStandInError"] if Dynamo failed on our stand-in code, which says nothing about the issue."""
    outside_torch = [frame.filename for frame in traced if "/torch/" not in frame.filename]
    return ["NoStandInError"] if outside_torch and outside_torch[-1].startswith(STAND_INS) else []


def _is_raised_by_compiler(error: BaseException, chain: list[BaseException], script: str) -> bool:
    """Return whether the error arose inside the compiler, and not in script code that the compiler called."""
    causes = _causes(error)
    inner = [
        frame.filename for link in [*chain[1:], *causes] for frame in traceback.extract_tb(link.__traceback__)
    ]
    files = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
    for index, file in enumerate(files):
        if TRACING.search(file) or GENERATED.search(file):
            return script not in [*files[index:], *inner]
    # Newer releases cut the compiler's own frames out of a traceback.
    return bool(files) and files[-1].endswith("/torch/_dynamo/eval_frame.py") and script not in inner


def traced_line(frames: Iterable[traceback.FrameSummary], script: str) -> Json | None:
    """Describe the innermost frame in the user's code or a library. Failing that, take one in torch.nn."""
    named = [(_package_of(frame.filename, script), frame) for frame in frames]
    own = script, tempfile.gettempdir()  # a script writes the other files to a temporary folder
    outside = [
        (package, frame)
        for package, frame in named
        if (package != "torch" if package else frame.filename.startswith(own))
    ]
    in_a_module = [(package, frame) for package, frame in named if "/torch/nn/" in frame.filename]
    for package, frame in (outside or in_a_module)[-1:]:
        code = (frame.line or "")[:NAME_LENGTH]
        return {"package": package, "function": _qualified_name(frame)[:NAME_LENGTH], "code": code}
    return None


def _package_of(file: str, script: str) -> str | None:
    """Return the package that holds the file. The script has none, even if it is a project's test."""
    packages = [] if file == script else PACKAGE.findall(file)
    return packages[-1] if packages else None


def _qualified_name(frame: traceback.FrameSummary) -> str:
    """Return the name of the frame's function, as `Class.method` if the source shows a class around it."""
    above = linecache.getlines(frame.filename)[: frame.lineno]
    outermost = next((line for line in reversed(above) if line.startswith(("class ", "def "))), "")
    owner = re.match(r"class (\w+)", outermost)
    name = re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", frame.name)
    return f"{owner[1]}.{name}" if owner and frame.name != "<module>" else name


def headline(text: str) -> str:
    return printable(text).strip().partition("\n")[0][:NAME_LENGTH]


def _packages(frames: list[traceback.FrameSummary]) -> list[str]:
    return [name for frame in frames for name in PACKAGE.findall(frame.filename)]


def _causes(error: BaseException) -> list[BaseException]:
    """Return the exceptions that Python would print above this one, nearest first."""
    causes: list[BaseException] = []
    while (cause := error.__cause__ or error.__context__) and len(causes) < 10:
        causes.append(cause)
        error = cause
    return causes


def _torch_frames(frames: list[traceback.FrameSummary]) -> list[Json]:
    folder = str(Path(getattr(sys.modules.get("torch"), "__file__", None) or "/torch/_").parent)
    places = dict.fromkeys(
        ("torch" + frame.filename[len(folder) :], frame.lineno or 0, frame.name)
        for frame in frames
        if frame.filename.startswith(folder + "/")
    )
    return [
        {"file": file[:NAME_LENGTH], "line": line, "function": function[:NAME_LENGTH]}
        for file, line, function in list(places)[:20]
    ]


def printable(text: str) -> str:
    """Make text safe to publish: hide the interpreter's folder, and drop colour codes and bad characters."""
    # The interpreter's folder may lie in the operator's home.
    if not f"{sys.base_prefix}/".startswith("/usr/"):
        text = text.replace(f"{sys.base_prefix}/", "/python/")
    return COLOUR_CODE.sub("", text).encode(errors="replace").decode()


def unwrap(error: BaseException) -> list[BaseException]:
    """Return the error, followed by each exception that the compiler wrapped inside it."""
    chain = [error]
    while type(chain[-1]).__name__ in WRAPPERS and len(chain) < 10:
        inner = getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__ or chain[-1].__context__
        if not isinstance(inner, BaseException):
            break
        chain.append(inner)
    return chain


def _stage(chain: list[BaseException], files: list[str], compiled: bool) -> str:
    if any(type(link).__name__ in BACKEND_WRAPPERS for link in chain):
        return "backend"
    outermost = next(filter(TRACING.search, files), None)
    is_tracing = outermost and not outermost.endswith(CHECKING_INPUTS)
    if type(chain[0]).__module__.startswith("torch._dynamo") or is_tracing:
        return "dynamo"
    return "runtime" if compiled or any(map(GENERATED.search, files)) else "script"


def _traced_frames(chain: list[BaseException]) -> list[traceback.FrameSummary]:
    stacks = (getattr(link, "real_stack", None) for link in chain)
    return [frame for frame in next(filter(None, stacks), []) if HARNESS not in frame.filename]


def _format(error: BaseException, frames: list[traceback.FrameSummary]) -> str:
    shown = [frame for frame in frames if HARNESS not in frame.filename]
    lines = traceback.format_list(shown)
    if len(lines) > 6:
        lines[1:-4] = ["  ...\n"]
    ending = "".join(traceback.format_exception_only(type(error), error))
    text = "Traceback (most recent call last):\n" + "".join(lines)[-TEXT_LENGTH // 2 :] + ending
    return printable(text)[:TEXT_LENGTH].rstrip()
