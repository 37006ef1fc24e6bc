"""Finds the functions that broke or fixed a script, by patching a good release's code into a bad one."""
