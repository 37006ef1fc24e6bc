"""Seeded deliveries and faults against real processes."""
