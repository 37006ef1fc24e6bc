"""Decides whether an issue is about torch.compile, and whether it reports a defect."""

import re

from bot.reading.failure import SPEED, states_a_failure
from bot.reading.posts import ParsedPost
from bot.reading.snippets.complete import Script
from bot.reading.snippets.fragments import CodeFragment
from bot.reading.snippets.usage import COMPILES, TRACES
from bot.reading.text import FRAME, SHORT_FRAME, mark_output
from workers.schema.kinds import COSTS
from workers.schema.triage import ReportedFailure

# Other projects' compilers, each with a pattern for its names. The first match wins, so a compiler that
# builds on another comes after it.
THIRD_PARTY_BACKENDS = {
    "nexfort": "nexfort",
    "onediff": "onediffx?",
    "stable-fast": "sfast|stable-fast",
    "Torch-TensorRT": "(?:torch[-_])?tensorrt",
    "OpenVINO": "openvino",
    "IPEX": "ipex|intel_extension_for_pytorch",
    "OpenXLA": "openxla|torch_xla",
    "Hidet": "hidet",
    "TVM": "tvm",
    "ONNX Runtime": "onnxrt",
    "Thunder": "thunder",
    "MIGraphX": "(?:torch_)?migraphx",
    "Gaudi": "hpu_backend",
}
# The name given as a backend: `backend="tvm"`.
BACKEND_ARGUMENT = re.compile(r"""backend ?[=:] ?["']([\w-]{1,40})["']""")
# The package in an installed file's path: `site-packages/hidet/`.
PACKAGE_IN_PATH = re.compile(r"-packages[/\\]([\w-]{1,40})[/\\]")
# Code that configures the compiler: `torch._dynamo.config`, `torch._inductor`.
CONFIGURES = re.compile(r"\b_?dynamo\.(?:config|mark_dynamic)\b|\btorch\._inductor\b")
# A flag or a variable that turns compiling on: `--torch_compile`, `PYTORCH_TEST_WITH_DYNAMO`.
SWITCH = re.compile(
    r"--(?:enable[-_])?torch[-_]compile\b(?![ =](?:[fF]alse|0))|--dynamo[-_]backend[ =](?![\"']?no)\w*"
    r"|--inductor\b"
    r"|\b(?:TORCHDYNAMO|TORCHINDUCTOR)_(?!DISABLE=)[A-Z_]{1,60}(?==\S{1,40} .{0,200}\bpy)"
    r"|PYTORCH_TEST_WITH_(?:DYNAMO|INDUCTOR)"
)
# A sure name of the compiler or of a part of it: "torch.compile", "inductor", "graph break".
COMPILER_NAME = re.compile(
    r"torch[._]compile[dr]?\b|torch[ ._]{0,2}(?:dynamo|inductor)|inductor\b"
    r"|\baot[_ ]?(?:autograd|eager|dispatch)|\baoti\b|compiled[ _]autograd|\bpt2\b|\bfullgraph\b"
    r"|\bgraph[ -]breaks?\b"
    r"|compile_repeated_blocks|\bdynamo_backend\b"
)
# A name that may also mean building PyTorch from source: "pytorch compile error".
LOOSE_NAME = re.compile(r"torch[ -]compil(?:e|ed|er|ing|ation)\b")
# A sign of a build from source: "setup.py", "cmake error".
BUILDING = re.compile(
    r"setup\.py|from source|cmakefiles|cmake error|ninja: build stopped|compilation terminated"
)
# The word "dynamo" by itself, not in a path or as a keyword argument.
DYNAMO = re.compile(r"(?<![\w/-])_?dynamo\b(?!=)")
# Another product of that name: "nvidia dynamo", "dynamodb".
OTHER_DYNAMO = re.compile(r"ai-dynamo|nvidia dynamo|dynamo planner|dynamo ?db")
# A path of the compiler's code or cache: `torch/_dynamo`, `/tmp/torchinductor_root`.
COMPILER_PATH = re.compile(r"torch[/\\](_dynamo|_inductor|_functorch[/\\]_?aot_autograd)|(torchinductor)_")
# Output that only the compiler causes: `BackendCompilerFailed`, `[__graph_breaks]`.
COMPILER_OUTPUT = re.compile(
    r"torch\._(?:dynamo|inductor)\.exc\.\w{1,60}|BackendCompilerFailed|\"_orig_mod\.|'OptimizedModule' object"
    r"|\[__(?:graph_breaks|recompiles)\]|torch[./\\]onnx[./\\]_internal[./\\]exporter"
)
# One of Dynamo's warnings: "torch._dynamo hit config.cache_size_limit".
COMPILER_WARNING = re.compile(r"torch\._dynamo hit config|WON'T CONVERT")
# These always compile, so their logs show the compiler whatever the issue is about.
SERVING_ENGINES = ("vllm", "sglang", "lmdeploy", "aphrodite", "tensorrt_llm")
# An engine's name, as in "vllm serve", but not in a list of packages such as `vllm==0.6.0`.
ENGINE_IN_USE = re.compile(rf"\b(?:{'|'.join(SERVING_ENGINES)})\b(?!==| {{2,}}\d)")
# A line that is a command, a list of settings or a log: "vllm serve my-model", "INFO 12:00:01 ready".
NOT_A_SENTENCE = re.compile(
    r"--[\w-]{1,60}+(?:[ =](?!and |or |with )[^\s-]\S{0,200}+)?[ \\]{1,20}--"
    r"|^\W{0,40}(?:--\S*+(?: \S++)?[ \\]*+$|(?:python3?|vllm serve|docker run|export) )"
    r"""|\w(?:=|["']: ?)[^\s,]{1,200}+, ?["']?\w{1,60}(?:=|["']:)"""
    r'|\b(?:INFO|WARNING|ERROR|DEBUG)\b|\d\d:\d\d:\d\d|\.py(?::\d|", line)'
    r"|disable torch compile by not using"  # SGLang's advice on any failure to capture a CUDA graph
)
# Every call of a compiled model passes through these.
CALL_WRAPPERS = ("eval_frame.py", "external_utils.py")
LAYERS = {"_dynamo": "Dynamo", "_inductor": "Inductor", "torchinductor": "Inductor"}
# A line of an environment dump: `TORCHINDUCTOR_CACHE_DIR=/tmp`, `- dynamo_backend: NO`.
SETTING_LINE = re.compile(r"^[- \t\u2022]*+(?:[A-Z_]{4,80}=\S*+$|dynamo_(?:config|backend):.*)", re.MULTILINE)
# If the compiler is named on one line only, and later than this, it is only named in passing.
OPENING_CHARACTERS = 2500
MOST_EVIDENCE = 8
# Text that names the compiler and proves nothing: a URL, `torchdynamo_disable=1`, or the pool of compile
# workers, which also starts in servers that compile nothing.
NO_EVIDENCE = re.compile(
    r"https?://[^\s)]++|torch/_inductor/compile_worker|torch(?:dynamo|_compile)_disable=1"
)
# Words that deny the name after them: "without using ", "unrelated to ".
NOT_IN_USE = re.compile(
    r"(?:\bnot|n't|\bwithout|\bno|\bunrelated to|\bregardless of|\bnothing to do with|\bindependent of)"
    r" (?:(?:us(?:e|ing)|need|involve|any|related to|specific to|caused by) )?`?$"
)
# A title that is surely a request or a question: "[rfc] ...", "how to export a model".
REQUEST_TITLE = re.compile(
    r"\[(?:feature|rfc|proposal|docs?|discussion|tracker|roadmap)\b|\bfeature request|^rfc\b"
    r"|^(?:\[[^\]]{1,40}\] ?){0,4}(?:how (?:to|do i|can i)|is there a way|is it possible to|please add"
    r"|add (?:support|an? (?:option|flag|way)))\b"
)
# A title that may be a request, or a bug: "add with alpha ...", "what torch.compile returns ...".
POSSIBLE_REQUEST_TITLE = re.compile(
    r"\[(?:question|usage)\b|^(?:feature|question)\b|documentation|\?$"
    r"|^(?:\[[^\]]{1,40}\] ?){0,4}(?:how (?:do|can|does)|is there|is it possible|what|add|would)\b"
)
# A heading of an issue template for requests or questions: "### the feature, motivation and pitch".
REQUEST_TEMPLATE = re.compile(
    r"^#{1,4} .{0,4}(?:the feature, motivation|feature request|the doc issue|motivation|questions? and help"
    r"|is your feature request|how would you like to use)",
    re.MULTILINE,
)
# Words that ask for help or for a feature: "is there a way", "would be nice".
QUESTION = re.compile(
    r"\b(?:is there (?:a|any) way|how (?:do|can|should) (?:i|we)|is it possible to|would be (?:nice|great"
    r"|useful))\b"
)
# A word that reports a fault: "fails", "incorrect", "cannot".
FAULT = re.compile(r"\b(?:error|fail|crash|wrong|incorrect|broke|nan\b|mismatch|can(?:no|')t)")


def third_party_backend(title: str, text: str) -> str | None:
    """Return the name of another project's compiler if the title, the code or a traceback shows it.

    Being in a list of installed packages is not enough.
    """
    in_use = {*BACKEND_ARGUMENT.findall(text), *PACKAGE_IN_PATH.findall(text)}
    for name, pattern in THIRD_PARTY_BACKENDS.items():
        is_in_title = re.search(rf"\b(?:{pattern})\b", title, re.IGNORECASE)
        if is_in_title or any(re.fullmatch(pattern, used) for used in in_use):
            return name
    return None


def find_evidence(title: str, posts: list[ParsedPost]) -> list[str]:
    """Return up to eight reasons to think that the issue is about torch.compile, or [] if it isn't."""
    evidence = []
    context = f"{title}\n{posts[0].text}"
    is_serving = _names_an_engine(context.lower())
    if name := _compiler_name_in(title, context):
        evidence.append(f"the title says {name}")
    elif "[export]" in title.lower() and "torch" in context:
        evidence.append("the title says [export]")
    for post in posts:
        evidence += filter(None, (_evidence_in_code(fragment, is_serving) for fragment in post.fragments))
        evidence += _evidence_in_output(post.text, is_serving)
        words = SETTING_LINE.sub("", post.words)
        if is_serving:
            words = "\n".join(filter(_is_a_sentence, words.split("\n")))
        if name := _compiler_name_in(words, post.text):
            evidence.append(f"the text says {name}")
    return list(dict.fromkeys(evidence))[:MOST_EVIDENCE]


def is_defect(title: str, post: ParsedPost, failure: ReportedFailure | None, script: Script | None) -> bool:
    """Return whether the issue reports a bug, and not a question, a request or a cost with no script."""
    title, words = title.lower(), post.words.lower()
    if script and failure and (failure.type or failure.message):
        return True
    if failure and failure.kind in COSTS:  # without a script there is nothing to measure
        return bool(script and script.is_repro) and not REQUEST_TEMPLATE.search(words)
    if script and script.is_runnable and script.compiles:
        return states_a_failure(title, post, failure) or not _only_asks(title, words, failure)
    if REQUEST_TEMPLATE.search(words):
        return False
    kind = failure.kind if failure else None
    if (failure and failure.type) or kind in ("crash", "hang"):
        return True
    if script and kind in ("graph-break", "recompile"):
        return True
    if SPEED.search(title) and not FAULT.search(title):
        return False
    if script and kind and FAULT.search(title):
        return True
    if REQUEST_TITLE.search(title) or POSSIBLE_REQUEST_TITLE.search(title):
        return False
    is_called_a_bug = FAULT.search(title) or re.search("bug|regress|inconsisten|diverg|recompil", title)
    return bool((script and kind) or is_called_a_bug) or not (QUESTION.search(words) or SPEED.search(words))


def _only_asks(title: str, words: str, guessed: ReportedFailure | None) -> bool:
    """Return whether the issue is surely a request or a question.

    If we inferred a failure (`guessed`), only an issue template for requests is sure enough.
    """
    if REQUEST_TEMPLATE.search(words):
        return True
    if guessed:
        return False
    is_question = POSSIBLE_REQUEST_TITLE.search(title) and QUESTION.search(words)
    return bool(REQUEST_TITLE.search(title) or is_question)


def _evidence_in_code(fragment: CodeFragment, is_serving: bool) -> str | None:
    references = "\n".join(fragment.references)
    if "torch" not in references:
        references = references.replace(".compile()", "")  # Keras, JAX and LangGraph have such a method too
    found = COMPILES.search(references) or next(filter(None, map(TRACES.search, fragment.references)), None)
    if not found and not is_serving:
        found = CONFIGURES.search(references)
    return f"the code uses {found[0].strip(' =(')}" if found else None


def _names_an_engine(text: str) -> bool:
    return any(name in text for name in SERVING_ENGINES) and bool(ENGINE_IN_USE.search(text))


def _is_a_sentence(line: str) -> bool:
    return " " in line.strip() and not NOT_A_SENTENCE.search(line)


def _compiler_name_in(words: str, context: str) -> str | None:
    """Return the first name that `words` use for the compiler, unless it is denied or only in passing.

    `context` is searched for signs that an ambiguous name means something else.
    """
    words = NO_EVIDENCE.sub("", words.lower())
    if "import torch._dynamo" in words:
        words = words.replace("torch._dynamo", "")  # importing it doesn't compile anything
    names = [
        found
        for found in COMPILER_NAME.finditer(words)
        if not NOT_IN_USE.search(words[max(0, found.start() - 30) : found.start()])
    ]
    if not names and LOOSE_NAME.search(words) and not BUILDING.search(context.lower()):
        names = list(LOOSE_NAME.finditer(words))
    if not names and DYNAMO.search(words) and not OTHER_DYNAMO.search(context.lower()):
        names = list(DYNAMO.finditer(words))
    if not names:
        return None
    is_in_passing = (
        names[0].start() > OPENING_CHARACTERS and "\n" not in words[names[0].start() : names[-1].start()]
    )
    return None if is_in_passing else names[0][0]


def _evidence_in_output(text: str, is_serving: bool) -> list[str]:
    """Return what the text's logs, tracebacks and commands show of the compiler."""
    evidence = []
    said = COMPILER_OUTPUT.search(text)
    if not said and not is_serving:
        said = COMPILER_WARNING.search(text)
    if said:
        evidence.append(f"the log shows {said[0]}")
    if COMPILER_PATH.search(text):
        evidence += _evidence_in_frames(text, is_serving)
    if not is_serving and ("--" in text or "TORCH" in text) and SWITCH.search(text):
        lines = text.split("\n")
        commands = "\n".join(line for line, skip in zip(lines, mark_output(lines), strict=True) if not skip)
        if switch := SWITCH.search(commands):
            evidence.append(f"the command has {switch[0].strip()}")
    return evidence


def _evidence_in_frames(text: str, is_serving: bool) -> list[str]:
    """Return a sentence for each layer of the compiler that a traceback passes through."""
    frames = [*FRAME.finditer(text), *filter(None, (SHORT_FRAME.match(line) for line in text.split("\n")))]
    layers = []
    previous = ""
    for frame in frames:
        path = frame[1] or ""
        # Optimisers and checkpoints pass through Dynamo's `disable`, and import it, with nothing compiled.
        is_bystander = previous.endswith("_compile.py") or frame[2] == "<module>"
        is_bystander |= is_serving and path.endswith(CALL_WRAPPERS)
        if (found := COMPILER_PATH.search(path)) and not is_bystander:
            layers.append(LAYERS.get(found[1] or found[2], "AOTAutograd"))
        previous = path
    return [f"the traceback passes through {layer}" for layer in dict.fromkeys(layers)]
