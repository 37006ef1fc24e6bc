"""Imports what trials will import, once for each environment, so that its bytecode is on disk."""

import contextlib
import importlib
import sys

import torch

for name in ["torch._dynamo", "torch._inductor.compile_fx", "torch._inductor.codegen.cpp", *sys.argv[1:]]:
    # A library that can't be imported fails again in the trial, which reports it.
    with contextlib.suppress(Exception):
        importlib.import_module(name)
with contextlib.suppress(Exception):
    torch.compile(lambda x: x + 1, backend="aot_eager")(torch.ones(1))
