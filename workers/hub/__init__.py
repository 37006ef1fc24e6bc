"""The models that a script loads, fetched from the operator's hub outside the sandbox."""

from workers.hub.scripts import extra_libraries, loads_models, model_ids
from workers.hub.settings import HubSettings
from workers.hub.store import Hub

__all__ = ["Hub", "HubSettings", "extra_libraries", "loads_models", "model_ids"]
