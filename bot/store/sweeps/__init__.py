"""The record of sweeps: beginning one, handing out its checks, and keeping what they found."""
