"""The database side of sweeps, which run stored repros and watched tests on new releases."""
