"""Changes those options of a loader that a stand-in, or this machine, can't follow."""

from __future__ import annotations

from repro_templates.harness.request import Json
from repro_templates.models.session import Session

QUANTISATION = ("quantization_config", "load_in_8bit", "load_in_4bit")


def fit_to_this_machine(session: Session, options: Json) -> None:
    quantisation = [options.pop(name, None) for name in QUANTISATION]
    if any(quantisation):
        session.note("The stand-in is not quantised.")
    if str(options.get("attn_implementation")).startswith("flash"):
        session.note("Attention is sdpa, as flash-attn is not installed.")
        options["attn_implementation"] = "sdpa"
