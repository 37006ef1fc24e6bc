"""Chooses which trial to run next. The search only proposes claims, and the gate accepts or refuses them."""
