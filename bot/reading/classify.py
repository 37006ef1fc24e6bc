"""Whether an issue is about torch.compile, and whether it reports a defect."""

import re

from bot.reading.logs import FRAME, SHORT_FRAME, mark_output
from bot.reading.posts import Post
from workers.messages import ReportedFailure

CALL = re.compile(
    r"\btorch\.compile\b|\b_?dynamo\.(?:optimize|export|explain|config|mark_dynamic)\b"
    r"|\bcompile_repeated_blocks\b"
    r"|\btorch\._inductor\b|\baot_(?:function|module|export_module)\b|\bdynamo_backend ?=(?! ?[\"']no)"
    r"|\bTorchDynamoPlugin\b|\btorch_compile(?:_backend|_mode)? ?= ?(?:True|[\"'])|\bCompileConfig\("
    r"|\.compile\((?:fullgraph|dynamic|backend|mode)=|from torch import compile\b"
)
TORCH_ALIAS = re.compile(r"^import torch as (\w{1,20})$", re.MULTILINE)
IMPORTED_COMPILE = re.compile(r"^from torch import (?:\w++, ?)++compile\b", re.MULTILINE)
BARE_COMPILE = re.compile(r"(?<!\bre)\.compile\(\)")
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
    r"torch\._(?:dynamo|inductor)\.exc\.\w{1,60}|BackendCompilerFailed|torch\._dynamo hit config"
    r"|WON'T CONVERT|\"_orig_mod\.|'OptimizedModule' object"
    r"|\[__(?:graph_breaks|recompiles)\]"
)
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

WISH = re.compile(
    r"\[(?:feature|rfc|proposal|question|docs?|usage|discussion|tracker|roadmap)\b|\bfeature request"
    r"|^(?:feature|rfc|question)\b"
    r"|^(?:\[[^\]]{1,40}\] ?){0,4}(?:how (?:to|do|can|does)|is there|is it possible|what|add|please add"
    r"|would)\b|documentation"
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
SPEED = re.compile(
    r"\bslow(?:er|down|ly|ness)?\b|\bperf(?:ormance)?\b|speed-?\s?up|\blatency|throughput"
    r"|compil(?:e|ation)[ -]time"
    r"|takes? (?:too |very |so )?long|\bfaster\b|\boverhead\b(?<!reduce-overhead)"
)


def find_evidence(title: str, posts: list[Post]) -> list[str]:
    """Why the issue is about torch.compile; nothing if it isn't. `posts` are the ones that count."""
    evidence = []
    if name := _name_in(title, f"{title}\n{posts[0].text}"):
        evidence.append(f"the title says {name}")
    for post in posts:
        for piece in post.pieces:
            code = re.sub(r"(?m)^[ \t]*+#.*", "", piece.code)
            if alias := TORCH_ALIAS.search(code):
                code = re.sub(rf"(?<![\w.]){alias[1]}\.", "torch.", code)
            code = IMPORTED_COMPILE.sub("from torch import compile", code)
            if call := CALL.search(code) or ("import torch" in code and BARE_COMPILE.search(code)):
                evidence.append(f"the code uses {call[0].strip(' =(')}")
        evidence += _evidence_in_output(post.text)
        if name := _name_in(SETTING_LINE.sub("", post.words), post.text):
            evidence.append(f"the text says {name}")
    return list(dict.fromkeys(evidence))[:8]


def is_defect(title: str, post: Post, failure: ReportedFailure | None, has_script: bool) -> bool:
    title, words = title.lower(), post.words.lower()
    kind = failure.kind if failure else None
    if failure and (failure.type or failure.message) and has_script:
        return True
    if WISH_FORM.search(words):
        return False
    if (failure and failure.type) or kind in ("crash", "hang"):
        return True
    if kind in ("graph-break", "recompile") and has_script:
        return True
    if SPEED.search(title) and not FAULT.search(title):
        return False
    if kind and has_script and (FAULT.search(title) or not WISH.search(title)):
        return True
    is_asking = WISH.search(title) or title.endswith("?")
    if is_asking:
        return False
    is_called_a_bug = FAULT.search(title) or re.search("bug|regress|inconsisten|diverg|recompil", title)
    return bool(is_called_a_bug) or not (QUESTION.search(words) or SPEED.search(words))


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


def _evidence_in_output(text: str) -> list[str]:
    evidence = []
    if said := COMPILER_OUTPUT.search(text):
        evidence.append(f"the log shows {said[0]}")
    if COMPILER_PATH.search(text):
        evidence += _frames(text)
    if SWITCH.search(text):
        lines = text.split("\n")
        commands = "\n".join(line for line, skip in zip(lines, mark_output(lines), strict=True) if not skip)
        if switch := SWITCH.search(commands):
            evidence.append(f"the command has {switch[0].strip()}")
    return evidence


def _frames(text: str) -> list[str]:
    frames = [*FRAME.finditer(text), *filter(None, (SHORT_FRAME.match(line) for line in text.split("\n")))]
    layers = []
    previous = ""
    for frame in frames:
        path = frame[1] or ""
        # Optimisers and checkpoints pass through Dynamo's `disable`, and import it, with nothing compiled.
        is_bystander = previous.endswith("_compile.py") or frame[2] == "<module>"
        if (found := COMPILER_PATH.search(path)) and not is_bystander:
            layers.append(LAYERS.get(found[1] or found[2], "AOTAutograd"))
        previous = path
    return [f"the traceback passes through {layer}" for layer in dict.fromkeys(layers)]
