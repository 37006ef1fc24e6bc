import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from workers.errors import UnusableInputError
from workers.hub import HubSettings, LostFilesError, store

SCRIPT = 'import diffusers\nP.from_pretrained("org/model")'
EDITED = SCRIPT + "\nprint()"
OUTAGE = [503] * 100
CONFIGS = {"model_index.json": b"{}", "unet/config.json": b"{}"}
WEIGHTS = {
    "unet/diffusion_pytorch_model.safetensors": b"w" * 2000,
    "tokenizer/merges.txt": b"a b",
    "chat_template.jinja": b"{{ a }}",
}
UNWANTED = {
    "unet/diffusion_pytorch_model.bin": b"pickle",
    "unet/diffusion_pytorch_model.fp16.safetensors": b"w",
    "pipeline.py": b"print()",
    "../config.json": b"{}",
}


@pytest.fixture(autouse=True)
def model(hub_server):
    hub_server.models["org/model"] = CONFIGS | WEIGHTS | UNWANTED
    return hub_server.models["org/model"]


def files_in(mounts):
    (folder,) = mounts.values()
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_configs_are_fetched_and_everyone_can_read_them(make_hub):
    umask = os.umask(0o077)
    try:
        mounts = make_hub(real_weights="org/*").mounts(SCRIPT, weights=False)
    finally:
        os.umask(umask)
    assert files_in(mounts) == CONFIGS
    folder = mounts["/hub/configs/org--model"]
    assert all(path.stat().st_mode & 0o004 for path in [*folder.parents[:2], folder, *folder.rglob("*")])


def test_weights_come_without_code_or_pickles(make_hub):
    hub = make_hub(real_weights="other/model org/*")
    assert hub.has_weights_for(SCRIPT)
    assert files_in(hub.mounts(SCRIPT, weights=True)) == CONFIGS | WEIGHTS


@pytest.mark.parametrize(
    "settings", [{}, {"real_weights": "org/mod"}, {"real_weights": "*", "hub_url": "off"}]
)
def test_what_the_operator_has_not_allowed_is_not_asked_for(make_hub, hub_server, settings):
    hub = make_hub(**settings)
    assert not hub.has_weights_for(SCRIPT)
    assert hub.mounts(SCRIPT, weights=True) == {}
    assert hub_server.requests == []


def test_every_model_of_the_script_must_have_weights(make_hub):
    assert not make_hub(real_weights="*").has_weights_for(SCRIPT + '\nQ.from_pretrained("org/missing")')


def test_a_model_with_pickles_alone_has_no_weights(make_hub, model):
    del model["unet/diffusion_pytorch_model.safetensors"]
    assert not make_hub(real_weights="*").has_weights_for(SCRIPT)


def test_a_model_over_the_size_cap_is_not_downloaded(make_hub, hub_server):
    assert not make_hub(real_weights="*", real_weights_gb=1e-6).has_weights_for(SCRIPT)
    assert len(hub_server.requests) == 1


@pytest.mark.parametrize("claimed", [10, 5000])
def test_a_file_of_another_size_than_listed_leaves_nothing(make_hub, hub_server, claimed):
    hub_server.claimed_sizes["unet/diffusion_pytorch_model.safetensors"] = claimed
    hub = make_hub(real_weights="*")
    assert hub.mounts(SCRIPT, weights=True) == {}
    assert list(hub.folder.rglob("*.json")) == []


def test_a_config_must_be_json(make_hub, model):
    model["unet/config.json"] = b"<html>"
    assert make_hub().mounts(SCRIPT, weights=False) == {}


def test_what_a_killed_runner_left_is_cleared(make_hub):
    hub = make_hub()
    (hub.folder / "unfinished-configs").mkdir(parents=True)
    (hub.folder / "unfinished-configs" / "config.json").write_text("{")
    assert files_in(hub.mounts(SCRIPT, weights=False)) == CONFIGS


def test_threads_fetch_once(make_hub, hub_server):
    hub = make_hub()
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda _: files_in(hub.mounts(SCRIPT, weights=False)), range(8)))
    assert found == [CONFIGS] * 8
    assert len(hub_server.requests) == 1 + len(CONFIGS)


def test_a_refusal_is_remembered(make_hub, hub_server):
    hub, script = make_hub(), SCRIPT.replace("model", "gated")
    assert hub.mounts(script, weights=False) == hub.mounts(script, weights=False) == {}
    assert len(hub_server.requests) == 1


def test_what_was_fetched_outlives_the_hub(make_hub, hub_server):
    hub = make_hub()
    before = hub.mounts(SCRIPT, weights=False)
    hub_server.shutdown()
    hub_server.server_close()
    assert before
    assert hub.mounts(SCRIPT + '\nQ.from_pretrained("org/other")', weights=False) == before


def test_the_token_is_for_allowed_models_alone(make_hub, hub_server):
    make_hub(hub_token="secret", real_weights="org/model").mounts(
        SCRIPT + '\nQ.from_pretrained("org/private")', weights=False
    )
    tokens = {("private" in path, token) for path, token in hub_server.requests}
    assert tokens == {(False, "Bearer secret"), (True, None)}


def test_the_least_recently_used_model_is_evicted(make_hub, hub_server, monkeypatch):
    monkeypatch.setitem(store.MOST_KEPT, store.CONFIGS, 2)
    hub = make_hub()
    for moment, name in enumerate("abc"):
        hub.begin(continues=False)
        hub_server.models[f"org/{name}"] = CONFIGS
        (folder,) = hub.mounts(SCRIPT.replace("model", name), weights=False).values()
        os.utime(folder, (moment, moment))
    assert {path.name for path in folder.parent.iterdir()} == {"org--b", "org--c"}


def test_an_invalid_hub_url_is_refused_by_the_name_of_its_setting(monkeypatch):
    monkeypatch.setenv("COMPILE_TRIAGE_HUB_URL", "no")
    with pytest.raises(UnusableInputError, match="COMPILE_TRIAGE_HUB_URL"):
        HubSettings.load()


@pytest.mark.parametrize("fault", ["dropped", "cut short", 503, 429])
def test_a_failed_download_is_retried(make_hub, hub_server, fault):
    hub_server.faults = [fault, fault, None] * 2
    assert files_in(make_hub().mounts(SCRIPT, weights=False)) == CONFIGS


def test_a_job_that_began_in_an_outage_stays_without_files_and_the_next_gets_them(make_hub, hub_server):
    hub = make_hub(real_weights="*")
    hub_server.faults = [*OUTAGE]
    assert (hub.mounts(SCRIPT, weights=False), hub.has_weights_for(SCRIPT)) == ({}, False)
    hub_server.faults.clear()
    assert make_hub().mounts(SCRIPT, weights=False)  # another runner, with the same folder
    assert hub.mounts(SCRIPT, weights=False) == hub.mounts(EDITED, weights=False) == {}
    assert not hub.has_weights_for(SCRIPT)
    hub.begin(continues=False)
    assert hub.mounts(SCRIPT, weights=False) and hub.has_weights_for(SCRIPT)


def test_later_work_on_a_script_gets_what_its_job_got(make_hub, hub_server):
    hub_server.faults = [*OUTAGE]
    make_hub().mounts(SCRIPT, weights=False)
    hub_server.faults.clear()
    other_issue = SCRIPT + "\nother()"
    make_hub().mounts(other_issue, weights=False)
    later = make_hub()
    later.begin(continues=True)
    assert later.mounts(SCRIPT, weights=False) == later.mounts(EDITED, weights=False) == {}
    assert files_in(later.mounts(other_issue, weights=False)) == CONFIGS


def test_the_files_of_a_running_job_are_not_evicted(make_hub, hub_server, monkeypatch):
    monkeypatch.setitem(store.MOST_KEPT, store.CONFIGS, 1)
    hub_server.models["org/other"] = CONFIGS
    hub = make_hub()
    os.utime(*hub.mounts(SCRIPT, weights=False).values(), (0, 0))
    assert make_hub().mounts(SCRIPT.replace("model", "other"), weights=False)
    hub_server.faults = [*OUTAGE]
    assert files_in(hub.mounts(SCRIPT, weights=False)) == CONFIGS


@pytest.mark.parametrize("later", [False, True])
def test_files_that_are_gone_come_back_the_same_or_the_trial_does_not_run(make_hub, hub_server, model, later):
    hub = make_hub()
    (folder,) = hub.mounts(SCRIPT, weights=False).values()
    if later:
        hub.begin(continues=True)
    shutil.rmtree(folder)
    hub_server.faults = [*OUTAGE]
    with pytest.raises(LostFilesError):
        hub.mounts(SCRIPT, weights=False)
    hub_server.faults.clear()
    assert files_in(hub.mounts(SCRIPT, weights=False)) == CONFIGS
    shutil.rmtree(folder)
    model["unet/config.json"] = b'{"in_channels": 9}'
    with pytest.raises(LostFilesError):
        hub.mounts(SCRIPT, weights=False)
