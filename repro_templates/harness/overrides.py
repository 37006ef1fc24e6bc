"""torch's settings, by dotted name."""

from __future__ import annotations

import importlib

from repro_templates.harness.request import Json


def missing_setting(settings: Json) -> str | None:
    """Old releases accept any name in silence, which would pass for a trial of the setting."""
    for name in settings:
        module, _, attribute = name.rpartition(".")
        try:
            getattr(importlib.import_module(module), attribute)
        except (ImportError, AttributeError):
            return f"this release has no {name}"
    return None


def apply_settings(settings: Json) -> None:
    for name, value in settings.items():
        module, _, attribute = name.rpartition(".")
        setattr(importlib.import_module(module), attribute, value)
