"""All that the sandbox sees of the product. Runs on Python 3.8+ and torch 2.0+."""
