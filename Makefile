PYTHON ?= python3
FRAMEWORK ?= torch
FRAMEWORK_TESTS := tests/training tests/loops tests/trainers tests/fit tests/gpu/test_jobs.py tests/cli/test_docs.py tests/cli/test_install.py \
	tests/cli/test_torchrun.py tests/worker/test_long_steps.py tests/platforms/test_sagemaker_local.py tests/agent/test_unseeded_scripts.py
CLUSTER_TESTS := tests/hosts tests/servers tests/chaos
export PATH := $(CURDIR)/.venv/bin:$(CURDIR)/.tools/minio/bin:$(CURDIR)/.tools/kubernetes/bin:$(CURDIR)/.tools/node_modules/.bin:$(PATH)

.PHONY: demo quick test test-frameworks test-cluster test-slow test-oldest test-oldest-lightning test-oldest-transformers test-python test-gpu simulate generated fuzz chaos lint docs compile bench

demo: .venv/installed
	.venv/bin/python examples/demo.py $(FRAMEWORK)

quick: compile
	.venv/bin/ruff check
	SIMULATION_HISTORIES=40 .venv/bin/pytest -q -n 2 --dist worksteal tests/simulation tests/test_structure.py \
		tests/cluster tests/events $(foreach name,claims old_formats placement retention,tests/checkpoint/test_$(name).py)

# Four at once on two cores, since many tests wait for real deadlines.
test: lint compile
	.venv/bin/pytest -q -n 4 --dist worksteal -m "not slow" $(addprefix --ignore ,$(FRAMEWORK_TESTS) $(CLUSTER_TESTS))

# Whole PyTorch, TensorFlow and Keras jobs, the manual's snippets, the wheel, and jobs under other launchers.
# Keras gets processes of its own. One that had run hundreds of PyTorch tests has crashed in its garbage collector.
test-frameworks: compile
	.venv/bin/pytest -q -n 2 --dist worksteal -m "not slow" $(filter-out tests/fit,$(FRAMEWORK_TESTS))
	.venv/bin/pytest -q -n 2 --dist worksteal -m "not slow" tests/fit

# Several hosts, each in namespaces of its own, and jobs of many TensorFlow processes.
# Some run sshd, Slurm or a Kubernetes API server.
test-cluster: compile
	.venv/bin/pytest -q -n 2 --dist worksteal -m "not slow" $(CLUSTER_TESTS)

# The further cases of those scenarios, which would take CI past its time limit.
test-slow: compile
	.venv/bin/pytest -q -n 2 --dist worksteal -m slow

OLDEST_LIGHTNING := lightning==2.4.0 pytorch-lightning==2.4.0
# It takes an older huggingface-hub, which lacks the newer one's pytest plugin.
OLDEST_TRANSFORMERS := transformers==5.3.0 accelerate==1.16.0 'huggingface-hub<2' 'tokenizers<=0.23.0' 'kernels<0.11'

# Installs these packages beside the newest for one run of pytest, whose arguments follow the call.
pytest_with = folder=$$(mktemp -d) && trap 'rm -r $$folder' EXIT && \
	.venv/bin/python -m pip install -q --no-deps $(2) --target $$folder/site-packages $(1) && \
	PYTHONPATH=$$folder/site-packages .venv/bin/pytest -q -p no:huggingface_hub

# One interrupted script for each trainer. It imports so few modules that compiling all would take longer.
test-oldest: compile
	$(call pytest_with,$(OLDEST_LIGHTNING) $(OLDEST_TRANSFORMERS),--no-compile) \
		'tests/trainers/test_lightning.py::test_it_ends_as_without_reknit[stock-kill]' \
		'tests/trainers/test_transformers.py::test_interruptions_change_nothing[best_model-kill_often]'

test-oldest-lightning: compile
	$(call pytest_with,$(OLDEST_LIGHTNING)) -n 2 --dist worksteal tests/trainers/test_lightning*.py tests/trainers/test_fabric*.py

test-oldest-transformers: compile
	$(call pytest_with,$(OLDEST_TRANSFORMERS)) -n 2 --dist worksteal tests/trainers/test_transformers*.py tests/trainers/test_fabric*.py

# reknit reads a script's bytecode, which each Python changes, and conda's builds lack some calls.
VERSION ?= 3.14
test-python:
	folder=$$(mktemp -d) && trap 'rm -r $$folder' EXIT && \
	micromamba create --yes --quiet --prefix $$folder/python --channel conda-forge python=$(VERSION) pip pytorch-cpu && \
	$$folder/python/bin/pip install -q -e '.[aws]' accelerate datasets hypothesis 'moto[server]' pytest pytest-timeout pytest-xdist torchdata && \
	$$folder/python/bin/pytest -q -n 2 --dist worksteal -m "not slow" tests/loops tests/worker tests/agent

# Every CUDA path on real devices. It fails without a GPU, and skips the tests that need two if there is one.
test-gpu: compile
	.venv/bin/pytest -q -rsP tests/gpu tests/state/test_torch.py tests/training/test_sharded.py --gpu

FIRST_SEED ?= 0
SCRIPTS ?= 500
generated: compile
	PYTHONPATH="$(CURDIR)/tests" .venv/bin/python -m generated $$(seq $(FIRST_SEED) $$(($(FIRST_SEED) + $(SCRIPTS) - 1)))

simulate: .venv/installed
	SIMULATION_HISTORIES=5000 .venv/bin/pytest -q -n 2 --timeout 0 --durations 5 tests/simulation

# Each parser gets a minute of seeded inputs. `make test` runs the first few of them.
fuzz: compile
	FUZZ_SECONDS=$${FUZZ_SECONDS:-60} .venv/bin/pytest -q -rP -n 2 --timeout 0 tests/fuzz

# 320 faults on default settings: 32 in each of ten jobs, over the frameworks, the kinds of storage, spares and changes of size.
# With CI set, it fails where it would skip for want of MinIO or namespaces.
chaos: compile
	CI=1 CHAOS_SEED=$${CHAOS_SEED:-0} CHAOS_FAULTS=32 CHAOS_RESTARTS=100 .venv/bin/pytest -q -n 2 --dist worksteal tests/chaos

lint: docs
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/mypy
	.venv/bin/lint-imports

# The manual as a site, in build/site. A broken link or anchor fails it, which --quiet would prevent.
docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 .venv/bin/python -m mkdocs build --strict

# Where Python may not write bytecode, every process that a test starts would compile reknit again.
compile: .venv/installed
	.venv/bin/python -m compileall -q src

bench: .venv/installed
	.venv/bin/python -m benchmarks $(ONLY)

.venv/installed: pyproject.toml requirements-dev.txt
	@echo 'Installing reknit, PyTorch, TensorFlow and the test tools into .venv. This takes a few minutes, once.'
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -q -r requirements-dev.txt
	touch $@
