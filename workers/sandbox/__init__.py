"""The sandboxes in which untrusted scripts run."""
