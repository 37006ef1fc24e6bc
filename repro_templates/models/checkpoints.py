"""Writes tiny checkpoints to disk, so that a library's own loader still applies the script's options."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import tempfile
from pathlib import Path
from typing import Any, Callable, Iterator

from repro_templates.harness.request import Json
from repro_templates.models.context import NoStandInError

# This many take 1 GB in float32: once on the scratch disk, and once more in the process.
MOST_PARAMETERS = 125 * 10**6


@contextlib.contextmanager
def seeded(name: str) -> Iterator[None]:
    """Seed torch from `name`, so that every process makes the same weights. Restore its state after."""
    import torch

    with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
        torch.default_generator.manual_seed(int(_digest(name), 16))
        yield


def new_folder(files: dict[str, Json]) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="stand-in-"))
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def checkpoint(model_id: str, description: str, build: Callable[[], Any], dtype: Any = None) -> Path:
    """Save `build()` with random weights, and return its folder. Raises NoStandInError if it is too large.

    A later call with the same id, `description` and dtype reuses the folder.
    """
    import torch

    # Save in the dtype asked for: without accelerate, diffusers may keep a checkpoint's despite torch_dtype.
    dtype = dtype if dtype in (torch.float16, torch.bfloat16) else None
    folder = Path(tempfile.gettempdir(), f"stand-in-{_digest(f'{model_id} {description} {dtype}')}")
    if folder.exists():
        return folder
    # Don't seed from the description, which varies with the release and the names of the script's classes.
    with seeded(model_id):
        with torch.device("meta"):
            outline = build()
        if sum(parameter.numel() for parameter in outline.parameters()) > MOST_PARAMETERS:
            raise NoStandInError(f"{type(outline).__name__} is still too large after shrinking")
        model = build()
        for parameter in model.parameters():
            # Layers that start at zero, such as a ControlNet's last ones, would hide a wrong result.
            if parameter.ndim > 1 and not parameter.any():
                torch.nn.init.normal_(parameter, std=0.02)
    if dtype:
        torch.nn.Module.to(model, dtype)
    unfinished = new_folder({})
    model.save_pretrained(str(unfinished), safe_serialization=import_safetensors())
    return unfinished.rename(folder)


def import_safetensors() -> bool:
    """Import safetensors.torch, which some diffusers releases use unimported. Return whether it exists."""
    try:
        importlib.import_module("safetensors.torch")
    except ImportError:
        return False
    return True


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]
