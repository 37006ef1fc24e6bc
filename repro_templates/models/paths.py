"""Where the sandbox finds what the runner fetched from the hub."""

from __future__ import annotations

import json
from pathlib import Path

from repro_templates.harness.request import ROOT, Json

CONFIGS = Path(f"{ROOT}/hub/configs")
WEIGHTS = Path(f"{ROOT}/hub/weights")


def folder_name(model: str) -> str:
    # No valid id has two dashes in a row.
    return model.replace("/", "--")


def hub_config(model: str, subfolder: str, name: str = "config.json") -> Json | None:
    folder = CONFIGS / folder_name(model)
    # The earliest pipelines keep their components' files at the top.
    for path in (folder / subfolder / name, folder / name):
        if path.is_file():
            config = json.loads(path.read_bytes())
            return config if isinstance(config, dict) else None
    return None
