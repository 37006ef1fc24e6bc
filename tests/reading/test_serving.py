"""A serving engine always compiles, so the compiler in its logs doesn't make an issue a compile bug."""

import pytest

from bot.reading.reader import read_issue
from bot.reading.report import Issue

FRAME = '  File "/env/site-packages/{}", line 5, in run\n    step()\n'


def traceback(*paths):
    return (
        f"```\nTraceback (most recent call last):\n{''.join(map(FRAME.format, paths))}RuntimeError: no\n```"
    )


def is_compile(title, body):
    return read_issue(Issue(title=title, body=f"I serve a model with SGLang and vLLM.\n\n{body}")).is_compile


@pytest.mark.parametrize(
    "body",
    [
        "```\npython -m sglang.launch_server --model m --enable-torch-compile\n```",
        "python -m sglang.launch_server --enable-torch-compile",
        "launch \\\n  --enable-torch-compile \\\n  --torch-compile-max-bs 8",
        "I start it with --tp 8 --enable-torch-compile and send two requests.",
        "```\nTORCHINDUCTOR_CACHE_DIR=/cache python -m sglang.launch_server\n```",
        "server_args=ServerArgs(tp_size=8, enable_torch_compile=False, torch_compile_max_bs=32)",
        'with config: {"level": 3, "use_inductor": true, "compile_sizes": []}',
        "api-1  | INFO 03-22 09:50:03 [monitor.py:33] torch.compile takes 7.09 s in total",
        "3. disable torch compile by not using --enable-torch-compile",
        "```\ntorch._dynamo hit config.cache_size_limit (8)\n```",
        "```python\nimport torch\ntorch._dynamo.config.suppress_errors = True\nLLM('m').generate('a')\n```",
        traceback("torch/_dynamo/eval_frame.py", "vllm/attention/layer.py"),
    ],
)
def test_flags_settings_and_logs_are_no_evidence(body):
    assert not is_compile("The server stops answering", body)


@pytest.mark.parametrize(
    ("title", "body"),
    [
        ("Garbled output with --enable-torch-compile", ""),
        ("Garbled output", "With `--enable-torch-compile` the output is garbled."),
        ("Garbled output", "With --enable-torch-compile and --tp 2 it is garbled, and not without."),
        ("No start", "It hangs after `Dynamo bytecode transform time`."),
        ("No start", "```\ntorch._dynamo.exc.Unsupported: no\n```"),
        ("No start", traceback("torch/_dynamo/eval_frame.py", "torch/_inductor/codecache.py")),
        ("No start", "```python\nimport torch\ntorch.compile(torch.sin)(torch.ones(1))\n```"),
    ],
)
def test_the_authors_words_or_the_failure_still_count_as_evidence(title, body):
    assert is_compile(title, body)


def test_an_engine_that_is_only_installed_changes_nothing():
    body = "```\npython train.py --torch_compile\n```\n[pip3] vllm==0.8.5"
    assert read_issue(Issue(title="Training stops", body=body)).is_compile
