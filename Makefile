# Every target does its own set-up. CONTRIBUTING.md says what each is for.

PYTHON ?= python3
BIN := .local/venv/bin
CLUSTER_TOOL := $(BIN)/python -m hack.cluster
ON_CLUSTER := $(CLUSTER_TOOL) run $(BIN)/python -m
ISOLATED := $(BIN)/python -m hack.isolated python -m
# runtime is last because its Ray cluster stays up until pytest ends.
WITHOUT_CLUSTER := unit local rehearsal gpu runtime

# A GPU host may be offline, so there the Python that has torch and Ray is used as it is.
OWN_PYTHON = $(shell $(PYTHON) -c 'from importlib.util import find_spec as has; \
  print("yes" * all(map(has, ("torch", "ray", "pytest", "kubernetes", "cloudpickle", "pydantic"))))')
SOURCES = $(CURDIR)/sdk:$(CURDIR)/worker_image:$(CURDIR)/operator
ON_THIS_HOST = $(if $(OWN_PYTHON), \
  PYTHONPATH="$(SOURCES)$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m hack.isolated $(PYTHON) -m, \
  $(PYTHON) -m hack.bootstrap && $(ISOLATED))

# Which cluster (docs/local-cluster.md), as in `make up NODES=3` or `make demo CLUSTER=kind`.
ifeq ($(origin NODES),command line)
export KUBECOLLECTIVE_TEST_NODES := $(NODES)
endif
ifeq ($(origin CLUSTER),command line)
export KUBECOLLECTIVE_TEST_CLUSTER := $(CLUSTER)
endif

.PHONY: help setup lock generate lint test demo demo-local up redeploy down bench soak
.PHONY: test-slow test-gpu test-kueue test-torch-suite test-kuberay-1.5 test-images push-images

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z][^ ]*:.*## / {printf "%-18s%s\n", $$1, $$2}' Makefile

setup: ## Make the virtualenv, .local/venv, match the lock file
	@$(PYTHON) -m hack.bootstrap

lock: ## Pin what pyproject.toml asks for; ARGS=--upgrade moves the pins
	@$(PYTHON) -m hack.bootstrap --lock $(ARGS)

generate: setup ## Write the CRD and the API reference from the models
	$(BIN)/python -m hack.crd
	$(BIN)/python -m hack.reference

lint: setup ## Check style, types, import borders, generated files and the chart
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m hack.crd --check
	$(BIN)/python -m hack.reference --check
	$(BIN)/python -m hack.tools helm lint --strict charts/kubecollective

test: lint ## Lint, then run all tests but those of the targets test-*
	$(ISOLATED) pytest $(addprefix tests/,$(WITHOUT_CLUSTER))
	$(BIN)/python -m hack.simulation pytest tests/operations
	$(ON_CLUSTER) pytest -m 'not slow' \
	  $(addprefix --ignore=tests/,$(WITHOUT_CLUSTER) operations kueue fabric images)

demo: setup ## Form a group on two nodes, verify it and tear it down
	@$(ON_CLUSTER) hack.demo

demo-local: setup ## Form a group on this host, train on it and kill a rank. Needs only Python
	@$(BIN)/python -m hack.isolated --if-possible python -m hack.demo_local

up: setup ## Start a cluster with KubeRay and the chart; then run: . .local/env
	@$(CLUSTER_TOOL) up

redeploy: up ## Upgrade the chart and restart the operator from today's source

down: setup ## Stop the cluster
	@$(CLUSTER_TOOL) down

bench: ## Run the benchmarks, each beside its baseline
ifeq ($(ARGS),gpu)
	$(ON_THIS_HOST) bench.gpu
else
	@$(MAKE) --no-print-directory setup
	$(ON_CLUSTER) bench $(ARGS)
endif

soak: setup ## Deal random faults to a group that does checked all-reduces
	$(ON_CLUSTER) bench.soak $(ARGS)

test-slow: setup ## Run the longest tests on a cluster, and find a slow node among three
	$(ON_CLUSTER) pytest -m slow tests/e2e
	$(BIN)/python -m pytest tests/fabric

test-gpu: ## Run NCCL on this host's GPUs, with no Kubernetes. With no GPU, rehearse it
	$(ON_THIS_HOST) pytest tests/gpu $(ARGS)

test-torch-suite: setup ## Run all the backend tests in torch's wheel against the ray backend
	$(ISOLATED) tests.runtime.ray_backend.torch_suite $(ARGS)

test-kueue: setup ## Build Kueue, and run groups under its quota
	$(ON_CLUSTER) pytest tests/kueue --timeout=1800

test-kuberay-1.5: setup ## Run the main job on the oldest KubeRay that we support
	KUBECOLLECTIVE_TEST_KUBERAY=1.5.0 $(ON_CLUSTER) pytest tests/e2e/test_main_job.py

test-images: setup ## Build the Dockerfiles with buildah, and run the main job from those images
	KUBECOLLECTIVE_TEST_IMAGES=built $(ON_CLUSTER) pytest tests/e2e/test_main_job.py tests/images

push-images: setup ## Build the test images with Docker, and push them to KUBECOLLECTIVE_TEST_REGISTRY
	@$(CLUSTER_TOOL) push-images
