"""Stand-ins for diffusers' pipelines and models."""
