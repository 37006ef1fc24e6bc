"""The families of diffusion models, for when the hub gives no config."""
