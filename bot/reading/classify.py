"""Whether an issue is about torch.compile, and whether it reports a defect."""

import re

from bot.reading.failure import SPEED, states_a_failure
from bot.reading.posts import ParsedPost
from bot.reading.snippets.complete import Script
from bot.reading.snippets.fragments import CodeFragment
from bot.reading.snippets.usage import COMPILES, TRACES
from bot.reading.text import FRAME, SHORT_FRAME, mark_output
from workers.schema.kinds import COSTS
from workers.schema.triage import ReportedFailure

# The first that fits is named, so one that is built on another comes after it.
NAMES = {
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
BACKEND_ARGUMENT = re.compile(r"""backend ?[=:] ?["']([\w-]{1,40})["']""")
PACKAGE_IN_PATH = re.compile(r"-packages[/\\]([\w-]{1,40})[/\\]")
CONFIGURES = re.compile(r"\b_?dynamo\.(?:config|mark_dynamic)\b|\btorch\._inductor\b")
SWITCH = re.compile(
    r"--(?:enable[-_])?torch[-_]compile\b(?![ =](?:[fF]alse|0))|--dynamo[-_]backend[ =](?![\"']?no)\w*"
    r"|--inductor\b"
    r"|\b(?:TORCHDYNAMO|TORCHINDUCTOR)_(?!DISABLE=)[A-Z_]{1,60}(?==\S{1,40} .{0,200}\bpy)"
    r"|PYTORCH_TEST_WITH_(?:DYNAMO|INDUCTOR)"
)
NAME = re.compile(
    r"torch[._]compile[dr]?\b|torch[ ._]{0,2}(?:dynamo|inductor)|inductor\b"
    r"|\baot[_ ]?(?:autograd|eager|dispatch)|\baoti\b|compiled[ _]autograd|\bpt2\b|\bfullgraph\b"
    r"|\bgraph[ -]breaks?\b"
    r"|compile_repeated_blocks|\bdynamo_backend\b"
)
# "pytorch compile error" may as well be about building PyTorch.
LOOSE_NAME = re.compile(r"torch[ -]compil(?:e|ed|er|ing|ation)\b")
BUILDING = re.compile(
    r"setup\.py|from source|cmakefiles|cmake error|ninja: build stopped|compilation terminated"
)
DYNAMO = re.compile(r"(?<![\w/-])_?dynamo\b(?!=)")
# NVIDIA has an inference server of that name.
OTHER_DYNAMO = re.compile(r"ai-dynamo|nvidia dynamo|dynamo planner|dynamo ?db")
COMPILER_PATH = re.compile(r"torch[/\\](_dynamo|_inductor|_functorch[/\\]_?aot_autograd)|(torchinductor)_")
COMPILER_OUTPUT = re.compile(
    r"torch\._(?:dynamo|inductor)\.exc\.\w{1,60}|BackendCompilerFailed|\"_orig_mod\.|'OptimizedModule' object"
    r"|\[__(?:graph_breaks|recompiles)\]|torch[./\\]onnx[./\\]_internal[./\\]exporter"
)
COMPILER_WARNING = re.compile(r"torch\._dynamo hit config|WON'T CONVERT")
# These compile as a matter of course, so their reports show the compiler whatever they are about.
SERVING_ENGINES = ("vllm", "sglang", "lmdeploy", "aphrodite", "tensorrt_llm")
ENGINE_IN_USE = re.compile(
    rf"\b(?:{'|'.join(SERVING_ENGINES)})\b(?!==| {{2,}}\d)"
)  # not in a list of packages
# Two flags in a row, a command, a setting among others, or the marks of a log's line.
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
SETTING_LINE = re.compile(r"^[- \t\u2022]*+(?:[A-Z_]{4,80}=\S*+$|dynamo_(?:config|backend):.*)", re.MULTILINE)
# A name that comes up in one line only, and later than this, is named in passing.
OPENING_CHARACTERS = 2500
# A pool of compile workers starts in servers that compile nothing, and shows in their profiles.
NO_EVIDENCE = re.compile(
    r"https?://[^\s)]++|torch/_inductor/compile_worker|torch(?:dynamo|_compile)_disable=1"
)
NOT_IN_USE = re.compile(
    r"(?:\bnot|n't|\bwithout|\bno|\bunrelated to|\bregardless of|\bnothing to do with|\bindependent of)"
    r" (?:(?:us(?:e|ing)|need|involve|any|related to|specific to|caused by) )?`?$"
)
SURE_WISH = re.compile(
    r"\[(?:feature|rfc|proposal|docs?|discussion|tracker|roadmap)\b|\bfeature request|^rfc\b"
    r"|^(?:\[[^\]]{1,40}\] ?){0,4}(?:how (?:to|do i|can i)|is there a way|is it possible to|please add"
    r"|add (?:support|an? (?:option|flag|way)))\b"
)
# A bug's title may read so too: "add with alpha ...", "what torch.compile returns ...".
MAYBE_WISH = re.compile(
    r"\[(?:question|usage)\b|^(?:feature|question)\b|documentation|\?$"
    r"|^(?:\[[^\]]{1,40}\] ?){0,4}(?:how (?:do|can|does)|is there|is it possible|what|add|would)\b"
)
WISH_FORM = re.compile(
    r"^#{1,4} .{0,4}(?:the feature, motivation|feature request|the doc issue|motivation|questions? and help"
    r"|is your feature request|how would you like to use)",
    re.MULTILINE,
)
QUESTION = re.compile(
    r"\b(?:is there (?:a|any) way|how (?:do|can|should) (?:i|we)|is it possible to|would be (?:nice|great"
    r"|useful))\b"
)
FAULT = re.compile(r"\b(?:error|fail|crash|wrong|incorrect|broke|nan\b|mismatch|can(?:no|')t)")


def third_party_backend(title: str, text: str) -> str | None:
    """A list of installed packages doesn't count: it must be in the title, the call or the traceback."""
    in_use = {*BACKEND_ARGUMENT.findall(text), *PACKAGE_IN_PATH.findall(text)}
    for name, word in NAMES.items():
        if re.search(rf"\b(?:{word})\b", title, re.IGNORECASE) or any(
            re.fullmatch(word, used) for used in in_use
        ):
            return name
    return None


def find_evidence(title: str, posts: list[ParsedPost]) -> list[str]:
    """Why the issue is about torch.compile; nothing if it isn't. `posts` are the ones that count."""
    evidence = []
    context = f"{title}\n{posts[0].text}"
    is_serving = _names_an_engine(context.lower())
    if name := _name_in(title, context):
        evidence.append(f"the title says {name}")
    elif "[export]" in title.lower() and "torch" in context:
        evidence.append("the title says [export]")
    for post in posts:
        evidence += filter(None, (_evidence_in_code(piece, is_serving) for piece in post.pieces))
        evidence += _evidence_in_output(post.text, is_serving)
        words = SETTING_LINE.sub("", post.words)
        if is_serving:
            words = "\n".join(filter(_is_a_sentence, words.split("\n")))
        if name := _name_in(words, post.text):
            evidence.append(f"the text says {name}")
    return list(dict.fromkeys(evidence))[:8]


def is_defect(title: str, post: ParsedPost, failure: ReportedFailure | None, script: Script | None) -> bool:
    title, words = title.lower(), post.words.lower()
    if script and failure and (failure.type or failure.message):
        return True
    if failure and failure.kind in COSTS:  # without a script there is nothing to measure
        return bool(script and script.is_repro) and not WISH_FORM.search(words)
    if script and script.is_runnable and script.compiles:
        return states_a_failure(title, post, failure) or not _only_asks(title, words, failure)
    if WISH_FORM.search(words):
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
    if SURE_WISH.search(title) or MAYBE_WISH.search(title):
        return False
    is_called_a_bug = FAULT.search(title) or re.search("bug|regress|inconsisten|diverg|recompil", title)
    return bool((script and kind) or is_called_a_bug) or not (QUESTION.search(words) or SPEED.search(words))


def _only_asks(title: str, words: str, guessed: ReportedFailure | None) -> bool:
    """Whether it is surely a wish or a question. `guessed` is a failure that nobody stated."""
    if WISH_FORM.search(words):
        return True
    if guessed:
        return False
    is_question = MAYBE_WISH.search(title) and QUESTION.search(words)
    return bool(SURE_WISH.search(title) or is_question)


def _evidence_in_code(piece: CodeFragment, is_serving: bool) -> str | None:
    references = "\n".join(piece.references)
    if "torch" not in references:
        references = references.replace(".compile()", "")  # Keras, JAX and LangGraph have such a method too
    found = COMPILES.search(references) or next(filter(None, map(TRACES.search, piece.references)), None)
    found = found or (None if is_serving else CONFIGURES.search(references))
    return f"the code uses {found[0].strip(' =(')}" if found else None


def _names_an_engine(text: str) -> bool:
    return any(name in text for name in SERVING_ENGINES) and bool(ENGINE_IN_USE.search(text))


def _is_a_sentence(line: str) -> bool:
    return " " in line.strip() and not NOT_A_SENTENCE.search(line)


def _name_in(words: str, context: str) -> str | None:
    words = NO_EVIDENCE.sub("", words.lower())
    if "import torch._dynamo" in words:
        words = words.replace("torch._dynamo", "")  # what an import does is no compiling
    names = [
        found
        for found in NAME.finditer(words)
        if not NOT_IN_USE.search(words[max(0, found.start() - 30) : found.start()])
    ]
    if not names and LOOSE_NAME.search(words) and not BUILDING.search(context.lower()):
        names = list(LOOSE_NAME.finditer(words))
    if not names and DYNAMO.search(words) and not OTHER_DYNAMO.search(context.lower()):
        names = list(DYNAMO.finditer(words))
    if not names:
        return None
    is_passing = (
        names[0].start() > OPENING_CHARACTERS and "\n" not in words[names[0].start() : names[-1].start()]
    )
    return None if is_passing else names[0][0]


def _evidence_in_output(text: str, is_serving: bool) -> list[str]:
    evidence = []
    if said := COMPILER_OUTPUT.search(text) or (None if is_serving else COMPILER_WARNING.search(text)):
        evidence.append(f"the log shows {said[0]}")
    if COMPILER_PATH.search(text):
        evidence += _frames(text, is_serving)
    if not is_serving and ("--" in text or "TORCH" in text) and SWITCH.search(text):
        lines = text.split("\n")
        commands = "\n".join(line for line, skip in zip(lines, mark_output(lines), strict=True) if not skip)
        if switch := SWITCH.search(commands):
            evidence.append(f"the command has {switch[0].strip()}")
    return evidence


def _frames(text: str, is_serving: bool) -> list[str]:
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
