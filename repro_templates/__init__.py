"""The only package of ours that is mounted in the sandbox. It runs on Python 3.8+ and torch 2.0+."""
