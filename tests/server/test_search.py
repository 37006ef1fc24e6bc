"""Pasted errors find their issues, on both databases. The errors are as torch 2.4.1 and 2.9.1 print them."""

import pytest
from selenium.webdriver import Keys

from testkit import samples
from tests.server.browser import find, leave, texts
from tests.server.local_bot import on_sqlite

ENDING = """
from user code:
   File "/home/ada/project/train.py", line 10, in step
    return layer(x)

Set TORCHDYNAMO_VERBOSE=1 for the internal stack trace (please do this especially if you're reporting a bug \
to PyTorch). For even more developer context, set TORCH_LOGS="+dynamo"
"""
BRANCH = """\
torch._dynamo.exc.Unsupported: Data-dependent branching
  Explanation: Detected data-dependent branching (e.g. `if my_tensor.sum() > 0:`). Dynamo does not support \
tracing dynamic control flow.
  Hint: Use `torch.cond` to express dynamic control flow.

  Developer debug context: attempted to jump with TensorVariable()
"""
SHAPE = """\
torch._dynamo.exc.Unsupported: Dynamic shape operator
  Explanation: Operator `aten.repeat_interleave.Tensor`'s output shape depends on input Tensor data.
  Hint: Enable tracing of dynamic shape operators with \
`torch._dynamo.config.capture_dynamic_output_shape_ops = True`

  Developer debug context: aten.repeat_interleave.Tensor
"""
MATMUL = """\
torch._dynamo.exc.TorchRuntimeError: Failed running call_function <built-in method matmul of type object at \
0x7f3a5c8d61c0>(*(FakeTensor(..., size=(2, 2)), FakeTensor(..., size=(3, 4))), **{}):
a and b must have same reduction dim, but got [2, 2] X [3, 4].
"""
PASTE = """
const clipboardData = new DataTransfer();
clipboardData.setData("text/plain", arguments[0]);
document.querySelector("[name=q]").dispatchEvent(new ClipboardEvent("paste", {clipboardData}));
"""
ENVIRONMENT = "```\nPyTorch version: 2.5.1\nIs debug build: False\n[pip3] triton==3.1.0\n```"


def on_rank(rank, error):
    return "\n".join(f"[rank{rank}]: {line}" for line in error.splitlines())


ERRORS = {"branch": BRANCH, "branch on a rank": on_rank(1, BRANCH), "shape": SHAPE, "matmul": MATMUL}
BRANCHES = ["branch on a rank", "branch"]


def reported(bot, title, error, **details):
    body = f"{samples.fenced(samples.SCRIPT)}\n\n```\n{error}{ENDING}```\n\n{ENVIRONMENT}"
    return bot.queued(body, title, **details)


@pytest.fixture
def tracker(bot):
    for title, error in ERRORS.items():
        reported(bot, title, error)
    return bot


def search(bot, text):
    answer = bot.http.get("/api/issues", query_string={"q": text}).json
    return [issue["title"] for issue in answer["issues"]], answer["is_approximate"]


def test_any_part_of_an_error_finds_its_issues_on_whichever_machine_it_was_printed(tracker):
    wanted = [
        ("\n".join(SHAPE.splitlines()[:2]), ["shape"]),
        (SHAPE.splitlines()[1], ["shape"]),
        (SHAPE + ENDING, ["shape"]),
        (on_rank(0, SHAPE), ["shape"]),
        (f"E0102 13:15:47.874000 22413 torch/_dynamo/convert_frame.py:1463] [0/0] {SHAPE}", ["shape"]),
        *((name, ["shape"]) for name in ("repeat_interleave", "aten::repeat_interleave")),
        ("torch.ops.aten.repeat_interleave.default", ["shape"]),
        *((error, BRANCHES) for error in (BRANCH, on_rank(0, BRANCH), on_rank(1, BRANCH))),
        (MATMUL.replace("0x7f3a5c8d61c0", "0x55d0e1"), ["matmul"]),
        ("a and b must have same reduction dim", ["matmul"]),
        ("triton", []),
    ]
    assert [(text, search(tracker, text)) for text, _ in wanted] == [
        (text, (titles, False)) for text, titles in wanted
    ]


def test_where_no_issue_has_every_word_the_nearest_are_ranked(tracker):
    elsewhere = ENDING.replace("/home/ada/project/train.py", "/mnt/bob/src/fit.py").replace("step", "run")
    later_release = MATMUL.replace("Failed running", "Dynamo failed to run FX node with fake tensors:")
    wanted = [
        (SHAPE + elsewhere, ["shape"]),
        (later_release.replace("(3, 4)", "(768, 512)"), ["matmul"]),
        ("torch.repeat_interleave", ["shape"]),
        ("torch._dynamo.exc.Unsupported: Attempted to call function marked as skipped: getrefcount", []),
        ("RuntimeError: CUDA error: an illegal memory access was encountered", []),
    ]
    assert [(text, search(tracker, text)) for text, _ in wanted] == [
        (text, (titles, bool(titles))) for text, titles in wanted
    ]
    reported(tracker, "nonzero", SHAPE.replace("repeat_interleave.Tensor", "nonzero.default"))
    assert search(tracker, SHAPE + elsewhere)[0] == ["shape", "nonzero"]


def test_a_title_ranks_first_and_then_the_words_in_a_row(bot):
    reported(bot, "A reduction dim is wrong", BRANCH)
    reported(bot, "in a row", MATMUL)
    reported(bot, "apart", "ValueError: the dim of this reduction\n")
    assert search(bot, "reduction dim")[0] == ["A reduction dim is wrong", "in a row", "apart"]


@on_sqlite
def test_the_pages_of_a_search_hold_each_match_once_however_it_is_ranked(tracker, monkeypatch):
    def paged(text):
        pages = (
            tracker.http.get("/api/issues", query_string={"q": text, "page": page}) for page in range(1, 6)
        )
        return [issue["title"] for page in pages for issue in page.json["issues"]]

    queries = ["shape", "from user code", f"{BRANCH} {samples.WORD}"]
    whole = [search(tracker, text)[0] for text in queries]
    monkeypatch.setattr("bot.web.dashboard.views.search.PAGE", 1)
    monkeypatch.setattr("bot.web.dashboard.views.search.COUNTED_AHEAD", 3)
    assert list(map(paged, queries)) == whole and list(map(len, whole)) == [1, 4, 2]


def test_a_private_issue_neither_matches_nor_hides_the_nearest_public_one(bot, github):
    github.private.add("Acme/secret")
    reported(bot, "shape", SHAPE)
    reported(bot, "secret", f"{SHAPE} {samples.WORD}", repository="Acme/secret")
    assert search(bot, f"{SHAPE} {samples.WORD}") == (["shape"], True)


@on_sqlite
def test_a_long_error_is_pasted_whole_and_the_page_says_when_it_is_only_near(browser, tracker):
    browser.get(tracker.address)
    find(browser, "[name=q]").click()
    browser.execute_cdp_cmd("Input.insertText", {"text": on_rank(0, f"Aborted\n{SHAPE}{ENDING}")})
    leave(browser, lambda: find(browser, "[name=q]").send_keys(Keys.ENTER))
    assert texts(browser, ".title") == ["shape"] and "nearest" in find(browser, "#approximate").text

    frames = (
        40 * '  File "/env/torch/_dynamo/symbolic_convert.py", line 983, in run\n    while self.step():\n'
    )
    browser.execute_script(PASTE, on_rank(0, f"Traceback (most recent call last):\n{frames}{MATMUL}{ENDING}"))
    leave(browser, lambda: find(browser, "[name=q]").send_keys(Keys.ENTER))
    assert texts(browser, ".title") == ["matmul"]
