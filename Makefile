# Every target does its own set-up. CONTRIBUTING.md says what each is for.

PYTHON ?= python3
BIN := .local/venv/bin
CLUSTER_TOOL := $(BIN)/python -m hack.cluster
ON_CLUSTER := $(CLUSTER_TOOL) run $(BIN)/python -m
ISOLATED := $(BIN)/python -m hack.isolated python -m
NOT_IN_SUITE_CLUSTER := unit compatibility/offline local rehearsal gpu runtime operations kueue fabric images \
  cgroup_v2 matrix monitoring network_policy release

# Each suite has a network of its own and keeps about 1.3 cores busy, so two at once fill two cores.
JOBS ?= 2
SIDE_BY_SIDE = --no-print-directory --jobs=$(JOBS) --output-sync=target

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
.PHONY: suite-unit suite-local suite-nccl suite-runtime suite-operations suite-cluster
.PHONY: test-quick quick-local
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
	$(BIN)/python -m hack.release.version
	$(BIN)/python -m hack.release.dashboard

lint: setup ## Check style, types, import layers, generated files and the chart
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python -m hack.crd --check
	$(BIN)/python -m hack.reference --check
	$(BIN)/python -m hack.release.version --check
	$(BIN)/python -m hack.release.dashboard --check
	$(BIN)/python -m hack.tools helm lint --strict charts/kubecollective

# Make starts them in this order. suite-runtime slows down most on a busy CPU, so it comes last,
# beside suite-operations, which mostly waits.
test: setup ## Lint, and run every suite-* target, JOBS of them at a time
	@$(MAKE) $(SIDE_BY_SIDE) suite-cluster lint suite-unit suite-local suite-nccl \
	  suite-operations suite-runtime

test-quick: setup ## Lint, unit tests and some real Ray and torch. Needs no root and no cluster
	@$(MAKE) $(SIDE_BY_SIDE) --keep-going suite-unit lint quick-local

quick-local: setup
	$(ISOLATED) pytest -m 'not slow' tests/local/shared_group

suite-unit: setup ## Run the tests that start neither Ray nor Kubernetes
	$(BIN)/python -m hack.isolated --if-possible python -m pytest -m 'not slow' tests/unit \
	  tests/compatibility/offline

suite-local: setup ## Run the tests on kc.local with Gloo
	$(ISOLATED) pytest -m 'not slow' tests/local

suite-nccl: setup ## Run the tests on kc.local with NCCL, or with its rehearsal
	$(ISOLATED) pytest tests/rehearsal tests/gpu

suite-runtime: setup ## Run the tests on plain Ray
	$(ISOLATED) pytest tests/runtime

suite-operations: setup ## Run the operator against a real API server and simulated pods
	$(BIN)/python -m hack.simulation pytest tests/operations

# The first line fetches what suite-operations needs, so that the two never run apt at once.
suite-cluster: setup ## Run all other tests, on a cluster
	@$(BIN)/python -m hack.simulation true
	$(ON_CLUSTER) pytest -m 'not slow' $(addprefix --ignore=tests/,$(NOT_IN_SUITE_CLUSTER))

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
else ifeq ($(words $(ARGS)) $(filter coordinator snapshots training weights,$(ARGS)),1 $(ARGS))
	@$(MAKE) --no-print-directory setup
	$(ISOLATED) bench.$(ARGS)
else
	@$(MAKE) --no-print-directory setup
	$(ON_CLUSTER) bench $(ARGS)
endif

.PHONY: torchft
torchft: setup ## Install torchft apart from the virtualenv, for the snapshots benchmark
	$(BIN)/uv pip install --python=$(BIN)/python --target=.local/torchft --no-deps torchft==0.2.0
	$(BIN)/uv pip install --python=$(BIN)/python --target=.local/torchft opentelemetry-exporter-otlp-proto-http==1.39.1

soak: setup ## Deal random faults to a warm group and a job, and check the values and the blame
	$(BIN)/python -m bench.soak $(ARGS)

test-slow: setup ## Run the longest tests, and find a slow node among three
	$(ISOLATED) pytest -m slow tests/unit tests/local
	$(ON_CLUSTER) pytest -m slow tests/e2e
	$(BIN)/python -m pytest tests/fabric

test-gpu: ## Run NCCL on this host's GPUs, with no Kubernetes. With no GPU, rehearse it
	$(ON_THIS_HOST) pytest tests/gpu $(ARGS)

test-torch-suite: setup ## Run all the backend tests in torch's wheel against the ray backend
	$(ISOLATED) tests.runtime.ray_backend.torch_suite $(ARGS)

.PHONY: test-matrix
test-matrix: setup ## Run the core tests on the oldest versions, and the client beside other tools
	$(BIN)/python -m hack.matrix $(ARGS)

test-kueue: setup ## Build Kueue, and run groups under its quota
	$(ON_CLUSTER) pytest tests/kueue --timeout=1800

test-kuberay-1.5: setup ## Run the main job on the oldest KubeRay that we support
	KUBECOLLECTIVE_TEST_KUBERAY=1.5.0 $(ON_CLUSTER) pytest tests/e2e/test_main_job.py

.PHONY: test-cgroup-v2 test-network-policy

IN_GUEST := $(BIN)/python -m hack.guest python -m
OUT_OF_MEMORY := tests/e2e/test_recovery.py tests/e2e/test_out_of_memory.py -k out_of_memory

test-cgroup-v2: setup ## Run the demo, and run out of memory, in a QEMU guest with cgroup v2
	$(BIN)/python -m pytest tests/hack/test_guest.py
	$(IN_GUEST) pytest tests/cgroup_v2 tests/hack/test_isolation.py
	$(IN_GUEST) hack.cluster run python -m hack.demo
	$(IN_GUEST) hack.cluster run python -m pytest --timeout=1800 $(OUT_OF_MEMORY)

test-network-policy: setup ## Build kube-router, and run groups where it enforces network policies
	$(BIN)/python -m pytest tests/network_policy --timeout=1800

test-images: setup ## Build the Dockerfiles with buildah, and run the main job from those images
	KUBECOLLECTIVE_TEST_IMAGES=built $(ON_CLUSTER) pytest tests/e2e/test_main_job.py tests/images

push-images: setup ## Build the test images with Docker, and push them to KUBECOLLECTIVE_TEST_REGISTRY
	@$(CLUSTER_TOOL) push-images

.PHONY: version release test-release test-monitoring

version: ## Print the version
	@PYTHONPATH=sdk $(PYTHON) -c 'from kubecollective.version import __version__ as v; print(v)'

# Make exports these three, so the shell expands them as data and never parses them.
release: setup ## Build a release's files into dist/release; takes REGISTRY, DOWNLOAD_URL and TAG
	@$(BIN)/python -m hack.release --registry="$$REGISTRY" --download-url="$$DOWNLOAD_URL" --tag="$$TAG"

test-release: setup ## Build a release, install it in each way, and run the main job
	$(BIN)/python -m pytest tests/release --timeout=1800 $(ARGS)

test-monitoring: setup ## Check the dashboard and the alerts against a real Prometheus
	$(ON_CLUSTER) pytest tests/monitoring --timeout=900 $(ARGS)
