.PHONY: demo test test-fast test-gpu score lint setup lock

# Three workers keep two cores busy while tests wait for installs, servers and time limits.
PYTEST = .venv/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

setup:
	@scripts/setup

demo:
	@scripts/setup
	.venv/bin/compile-triage triage examples/regression.md --versions torch=2.4.1,2.5.1,2.6.0 --cause --comment

test:
	@scripts/setup --tests
	$(PYTEST)

test-fast:
	@scripts/setup
	$(PYTEST) -m "not slow"

# PYTHON has a CUDA build of torch, with diffusers and transformers.
PYTHON ?= python3
test-gpu:
	@scripts/setup
	GPU_TEST_PYTHON=$(PYTHON) .venv/bin/pytest tests/gpu

# Triages the issues in benchmarks/cases, and fails if any verdict is wrong.
score:
	@scripts/setup
	.venv/bin/python -m benchmarks.verdicts

lint:
	@scripts/setup
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/actionlint .github/workflows/*.yml examples/workflow.yml
	.venv/bin/zizmor --offline --quiet --strict-collection --config .github/zizmor.yml action.yml .github/workflows examples/workflow.yml

lock:
	@scripts/setup
	.venv/bin/uv pip compile --quiet pyproject.toml --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock
