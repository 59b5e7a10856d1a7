PYTHON ?= python3
FRAMEWORK ?= torch
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/minio/bin:$(CURDIR)/.tools/kubernetes/bin:$(CURDIR)/.tools/node_modules/.bin:$(PATH)

.PHONY: demo test test-cluster chaos lint bench

demo: .venv/installed
	.venv/bin/python examples/demo.py $(FRAMEWORK)

# Three at once on two cores, since the slowest tests wait for real deadlines.
test: lint
	.venv/bin/pytest -q -n 3 --dist worksteal --ignore tests/hosts --ignore tests/servers --ignore tests/chaos

# Several hosts, each in namespaces of its own, and jobs of many TensorFlow processes.
# Some run sshd, Slurm or a Kubernetes API server.
test-cluster: .venv/installed
	.venv/bin/pytest -q -n 2 --dist worksteal tests/hosts tests/servers tests/chaos

# 200 faults: 50 in each of four jobs, over two frameworks and two kinds of storage.
# With CI set, it fails where it would skip for want of MinIO or namespaces.
chaos: .venv/installed
	CI=1 CHAOS_FAULTS=50 CHAOS_RESTARTS=100 .venv/bin/pytest -q -n 2 tests/chaos

lint: .venv/installed
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

bench: .venv/installed
	.venv/bin/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml requirements-dev.txt
	@echo 'Installing reknit, PyTorch, TensorFlow and the test tools into .venv. This takes a few minutes, once.'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -r requirements-dev.txt
	touch $@
