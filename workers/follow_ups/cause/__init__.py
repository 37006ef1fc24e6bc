"""Finds the definitions whose change broke a script, or fixed it, by moving them between two releases."""
