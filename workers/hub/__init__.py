"""Fetches the files of the models that a script loads from the operator's hub, outside the sandbox."""

from workers.hub.scripts import extra_libraries, loads_models, model_ids
from workers.hub.store import Hub, HubSettings, LostFilesError

__all__ = ["Hub", "HubSettings", "LostFilesError", "extra_libraries", "loads_models", "model_ids"]
