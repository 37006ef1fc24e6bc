"""Which trial comes next. The search proposes claims, and never makes a status."""
