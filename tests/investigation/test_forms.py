"""Scripts that a runner has to change: moved to the CPU, or given stand-ins."""

import pytest

from bot.writing.reasons import reason_text
from testkit.fake_executor import WITHOUT_GPU, FakeExecutor, error, failing, job, passing, releases, triage
from workers.schema.observation import Observation, Run
from workers.schema.triage import Override, ReportedFailure, TryRequest
from workers.script.devices import move_to_cpu, wants_gpu
from workers.search.investigate import investigate

LOADS = """\
import torch
from diffusers import UNet2DModel
model = UNet2DModel.from_pretrained("acme/painter", torch_dtype=torch.float16)
torch.compile(model)(torch.ones(1, 3, 8, 8), 1)
"""
ON_A_GPU = LOADS.replace("float16)", 'float16).to("cuda")')
REPORTED = ReportedFailure(type="Unsupported", message="cannot trace this", library_function="forward")


def executor(behave, weights=False):
    made = FakeExecutor(behave, torch=releases(["2.5.0", "2.6.0"]), diffusers=releases(["0.31.0"]))
    made.has_weights_for = lambda script: weights
    return made


def raising(**fields):
    run = Run(ended="raised", error=error(stage="script", **fields))
    return Observation(eager=run, plain=run, compiled=run)


@pytest.mark.parametrize(
    ("written", "moved"),
    [
        ("x.to(f'cuda:{rank}')", "x.to(f'cpu')"),
        ('torch.device("cuda", 0)', 'torch.device("cpu")'),
        ("(x + 1).pin_memory().cuda()", "(x + 1).cpu().cpu()"),
        ("x.to(torch.cuda.current_device())", 'x.to("cpu")'),
        ("print(torch.cuda.get_device_name(0))", 'print("cpu")'),
        ("init_process_group('nccl', device_id=device)", "init_process_group('gloo', device_id=None)"),
        ("x.to(0)", 'x.to("cpu")'),
        ("pipeline(task, device=0)", 'pipeline(task, device="cpu")'),
        ("torch.cuda.synchronize(x.to('cuda').device)", "None"),
        ("print(torch.cuda.max_memory_allocated() / 8)", "print(0 / 8)"),
        ("with torch.cuda.amp.autocast(): pass", "with torch.cpu.amp.autocast(): pass"),
    ],
)
def test_the_move_to_the_cpu(written, moved):
    assert wants_gpu(f"import torch\n{written}")
    assert move_to_cpu(written)[0] == moved


@pytest.mark.parametrize(
    "guard", ["assert torch.cuda.is_available(), 'no GPU'", "if not torch.cuda.is_available(): raise OSError"]
)
def test_a_check_for_a_gpu_lets_the_moved_script_through(guard):
    moved, changes = move_to_cpu(guard)
    exec(moved, {})
    assert changes == ["took out the check for a GPU"]


def test_work_on_streams_and_in_cuda_graphs_runs_in_order_on_a_cpu():
    script = """
side, start = torch.cuda.Stream(device="cuda"), torch.cuda.Event()
side.wait_stream(torch.cuda.current_stream())
with torch.cuda.device(0), torch.cuda.stream(side):
    done = ["warmed up"]
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    done += ["captured"]
graph.replay()
done += [start.elapsed_time(start)]
"""
    names = {}
    exec(move_to_cpu(script)[0], names)
    assert names["done"] == ["warmed up", "captured", 1.0]


@pytest.mark.parametrize(
    ("reason", "quoted", "status"),
    [
        ("builtin: __import__", None, "needs-gpu"),
        ("builtin: __import__", "Tensor.item", "needs-gpu"),
        ("Tensor.item", "Tensor.item", "reproduced"),
    ],
)
def test_a_graph_break_on_a_replaced_stream_is_not_the_reporters(reason, quoted, status):
    script = "import torch\ntorch.compile(lambda: torch.cuda.current_stream())()"
    made = executor(lambda each: passing(graph_breaks=[reason]) if "Mock" in each.script else WITHOUT_GPU)
    assert triage(made, "2.6.0", script, ReportedFailure(kind="graph-break", message=quoted)).status == status


@pytest.mark.parametrize(
    ("shows_it", "weights", "tried"),
    [
        ("tiny", True, ["tiny"]),
        ("real", True, ["tiny", "real"]),
        ("meta", False, ["tiny", "meta"]),
    ],
)
def test_models_grow_until_the_failure_shows(shows_it, weights, tried):
    made = executor(lambda each: failing() if each.models == shows_it else passing(), weights)
    found = triage(made, "2.6.0", LOADS, REPORTED)
    assert (found.status, found.models, found.last_good) == ("reproduced", shows_it, None)
    assert list(dict.fromkeys(each.models for each in made.experiments)) == tried


@pytest.mark.parametrize(
    ("script", "weights", "status"),
    [(LOADS, False, "inconclusive"), (LOADS, True, "not-reproduced"), (ON_A_GPU, True, "needs-gpu")],
)
def test_only_real_weights_on_the_scripts_own_device_clear_a_report(script, weights, status):
    assert triage(executor(lambda each: passing(), weights), "2.6.0", script).status == status


@pytest.mark.parametrize("script", [ON_A_GPU, LOADS])
def test_what_float16_hides_on_a_cpu_is_tried_in_bfloat16(script):
    found = triage(
        executor(lambda e: failing() if "bfloat16" in e.script else passing()), "2.6.0", script, REPORTED
    )
    assert (found.status, found.last_good) == ("reproduced", None)
    assert "changed float16 to bfloat16" in found.changes


def test_the_same_words_from_another_function_are_not_the_reported_failure():
    made = executor(lambda each: failing(error(library_function="scale_layers")))
    assert triage(made, "2.6.0", LOADS, REPORTED).status == "inconclusive"


@pytest.mark.parametrize(("raised_in", "status"), [("run", "reproduced"), ("load", "needs-gpu")])
def test_a_bare_assertion_is_known_by_its_function(raised_in, status):
    reported = ReportedFailure(type="AssertionError", raised_in="run")
    made = executor(lambda each: failing(error(chain=["AssertionError"], message="", raised_in=raised_in)))
    assert triage(made, "2.6.0", ON_A_GPU, reported).status == status


def test_a_script_that_never_reaches_the_compiler_on_a_cpu_is_said_to():
    found = triage(executor(lambda each: raising(chain=["ValueError"])), "2.6.0", ON_A_GPU, REPORTED)
    assert (found.status, found.why.code) == ("needs-gpu", "stops-on-cpu")


def test_a_missing_stand_in_is_not_put_down_to_the_gpu():
    found = triage(executor(lambda each: raising(chain=["NoStandInError"])), "2.6.0", ON_A_GPU, REPORTED)
    assert (found.status, reason_text(found.why)) == (
        "inconclusive",
        "no stand-in could be made for a model that the script loads",
    )


def test_an_error_in_eager_is_not_blamed_on_a_reporter_whose_model_was_replaced():
    made = executor(lambda each: raising(chain=["RuntimeError"], message="timestep must be given"))
    reported = ReportedFailure(type="RuntimeError", message="timestep must be given")
    assert triage(made, "2.6.0", LOADS, reported).status == "inconclusive"


def test_another_attempt_takes_up_each_form_where_it_was():
    def behave(experiment):
        return failing() if experiment.models == "meta" else passing()

    first = triage(executor(behave), "2.6.0", LOADS, REPORTED)
    again = executor(behave)
    assert investigate(job("2.6.0", LOADS, REPORTED), again, lambda progress: None, first.trials) == first
    assert again.experiments == []


def test_a_maintainers_changes_are_each_answered():
    def behave(experiment):
        if "# mended" in experiment.script or experiment.override == Override(arguments={"mode": "default"}):
            return passing()
        if "# typo" in experiment.script:
            return raising(chain=["NameError"])
        return failing(error(user_line=5 if "# longer" in experiment.script else 4))

    attempts = [TryRequest(script=f"# {word}\n{LOADS}") for word in ("mended", "longer", "typo")]
    attempts.append(TryRequest(override=Override(arguments={"mode": "default"})))
    asked = job("2.6.0", LOADS, REPORTED).model_copy(update={"attempts": attempts})
    found = investigate(asked, executor(behave), lambda progress: None)
    assert [answer.outcome for answer in found.answers] == ["good", "bad", "other", "good"]
    assert found.last_good is None


@pytest.mark.parametrize(
    ("chain", "device", "backend"),
    [
        (["Unsupported"], "cpu", "eager"),
        (["Unsupported"], "cuda", None),
        (["BackendCompilerFailed", "Unsupported"], "cpu", None),
    ],
)
def test_a_stand_in_on_a_cpu_is_spared_inductor_where_tracing_failed(chain, device, backend):
    made = executor(lambda each: failing())
    found = triage(made, "2.6.0", LOADS, REPORTED.model_copy(update={"chain": chain}), device=device)
    assert {each.backend for each in made.experiments} == {backend}
    assert any("Dynamo alone" in change for change in found.changes) == bool(backend)


def test_a_stand_in_is_spared_inductor_where_the_wrapper_failed():
    made = executor(lambda each: failing())
    lacking = {"chain": ["AttributeError"], "type": "AttributeError", "message": "'OptimizedModule' has no x"}
    triage(made, "2.6.0", LOADS, REPORTED.model_copy(update=lacking))
    assert {each.backend for each in made.experiments} == {"eager"}
