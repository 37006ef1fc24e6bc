"""Runs a script uncompiled and compiled, and reports what each compiled call did."""
