"""What the tests and the benchmarks share: a local GitHub, real processes, PostgreSQL and made-up issues."""
