"""Tests the masking of credentials, and the allow-lists of fields that quote no text."""

import time

import pytest

from bot.masking import storable
from bot.policy.text import KEPT, keep_allowed
from bot.web.dashboard.views.public import PUBLIC
from testkit.samples import BODY, new_key, pem
from workers.schema.triage import Cell, Findings

RANDOM = "q7Zp2Lx9" * 12
CREDENTIALS = {
    "login('{}')": f"hf_{RANDOM[:34]}",
    "export GH={}": f"ghp_{RANDOM[:36]}",
    "{}": f"github_pat_{RANDOM[:82]}",
    "id = '{}'": "AKIA" + RANDOM[:16].upper(),
    "aws_secret_access_key = '{}'": f"{RANDOM[:20]}/{RANDOM[:19]}",
    "pip install -i https://me:{}@index.example/simple": "hunter22",
    "wandb.login(key='{}')": "0a1b2c3d4e" * 4,
    "headers = {{'Authorization': 'Bearer {}'}}": RANDOM[:30],
    "login(token='{}') ": f"hf_oauth_{RANDOM[:30]}",
    "OpenAI('{}')": "sk-" + "0a1b2c3d" * 4,
    "Groq('{}')": f"gsk_{RANDOM[:52]}",
    "NVIDIA {}": f"nvapi-{RANDOM[:20]}-{RANDOM[:40]}",
    "api_key: str  =  '{}'": "0a1b2c3d-0a1b-0a1b-0a1b-0a1b2c3d4e5f",
    "os.environ.setdefault('WANDB_API_KEY', '{}')": "0a1b2c3d4e" * 4,
    "export WANDB_API_KEY={}": "0a1b2c3d4e" * 4,
    "!wandb login --relogin {}": "0a1b2c3d4e" * 4,
    "connect(password='{}')": "correct-horse!",
    "export DB_PASSWORD={}": "correct-horse!",
    "curl -H 'Authorization: Basic {}'": "bWU6aHVudGVyMjI=",
    "https://a.example/w.pt?sv=1&sig={}&se=2": f"{RANDOM[:30]}%3D",
    "jwt = '{}'": f"eyJ{RANDOM[:20]}.eyJ{RANDOM[:30]}.{RANDOM[3:46]}",
}


@pytest.mark.parametrize("line", CREDENTIALS)
def test_all_of_a_credential_is_masked_and_nothing_round_it(line):
    masked = storable(f"{BODY}{line.format(CREDENTIALS[line])}\n{BODY}")
    assert masked == f"{BODY}{line.format('REDACTED')}\n{BODY}" == storable(masked)


@pytest.mark.parametrize("line_break", ["\n", "\\n"])
def test_a_private_key_is_masked(line_break):
    lines = pem(new_key()).splitlines()
    masked = storable(line_break.join(lines))
    assert [line for line in lines[1:-2] if line in masked] == []


def test_what_reports_usually_hold_is_left():
    text = f"""from apex.optimizers import APEXFusedAdam
    tokenizer(pad_token="<|endoftext|>", token=hf_token); key = scaled_dot_product_attention_2d_kernel_v2
    keyJoin.apply(x); connect(password=password); PASSWORD=os.environ["A"]; export PASSWORD=$FROM_ELSEWHERE
    revision="{"0a1b2c3d4e" * 4}"  # /tmp/torchinductor_me/xy/c{"xy2ab" * 10}.py, http://localhost:8000/a@b"""
    assert storable(text) == text


@pytest.mark.parametrize("unit", ["eyJ", "sk-", "//", "://a:", "aws", "key=a", "-----PRIVATE KEY-----"])
def test_no_text_of_an_issues_size_holds_a_webhook_up(unit):
    started = time.process_time()
    storable(unit * (65_536 // len(unit)))
    assert time.process_time() - started < 2


def test_a_field_that_is_not_listed_is_blank_at_any_depth():
    cell = Cell(python="3.11", device="cpu", packages={"torch": "2.6.0"}, companions=["peft"])
    findings = Findings(status="reproduced", script="x", cells=[cell])
    kept = keep_allowed(findings, {Findings: "status cells", Cell: "python device"})
    assert (kept.status, kept.script) == ("reproduced", None)
    assert dict(kept.cells[0]) == {"python": "3.11", "device": "cpu", "packages": None, "companions": []}


@pytest.mark.parametrize("allowed", [PUBLIC, KEPT], ids=["public", "kept"])
def test_the_lists_name_real_fields_and_all_the_required_ones(allowed):
    for model, names in allowed.items():
        required = {name for name, field in model.model_fields.items() if field.is_required()}
        assert required <= set(names.split()) <= set(model.model_fields), model
