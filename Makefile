PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin
NEWEST := .venv-newest/bin
BUNDLE := build/kvrelay-gpu.pyz
SECRETS := $(addprefix deploy/secrets/,cluster_token admin_token api_key)
# Merely collecting these takes many seconds, so even their quick tests are left to `make test`.
SLOW_TO_IMPORT := tests/engines tests/connector/adapter tests/connector/transport/nixl \
	tests/experts/attention/test_link.py \
	$(addprefix tests/experts/test_,calls.py plugin.py role_sizes.py sidecar.py)
# Engines fill two cores by themselves, and the other tests one.
TWO_AT_ONCE := --numprocesses=2 --dist=loadfile

.PHONY: help setup venv venv-newest demo test test-quick lint proto baseline bench matrix soak simulate secrets
.PHONY: test-gpu gpu-bundle gpu-rehearsal

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-14s %s\n", $$1, $$2 }' Makefile

setup: ## .venv with CPU vLLM, and .venv-newest with the makers' newest on stand-in kernels
	@$(MAKE) --no-print-directory --jobs=2 venv venv-newest

venv: ## .venv alone, which is all that the demo needs
	@$(PYTHON) scripts/install.py .venv dev

venv-newest:
	@$(PYTHON) scripts/install.py .venv-newest newest

demo: venv ## start 1 prefill + 1 decode, stream one long chat, draw its transfer, stop
	@$(BIN)/python scripts/demo.py

test: setup lint ## lint, types, and every test but the matrix and the soak
	$(BIN)/pytest -m "not matrix and not soak" --ignore=tests/engines $(TWO_AT_ONCE) \
		--junitxml=build/test-results.xml
	$(BIN)/pytest -m "not matrix and not soak" tests/engines --junitxml=build/engine-results.xml
	$(NEWEST)/pytest -m "not matrix and not soak" --junitxml=build/newest-results.xml

test-quick: venv ## the tests that take under a minute together
	$(BIN)/pytest -m "not engine and not slow and not matrix and not soak" $(TWO_AT_ONCE) \
		$(addprefix --ignore=,$(SLOW_TO_IMPORT))

# The tests would only skip if torch could not use the GPU, as with a driver that is too old.
test-gpu: ## the CUDA tests and whole engines on this machine's GPU, with the makers' vLLM
	@$(PYTHON) scripts/install.py .venv-gpu gpu-tests
	.venv-gpu/bin/python -c "import torch; torch.ones(1, device='cuda')"
	PATH="$(CURDIR)/.venv-gpu/bin:$$PATH" pytest tests/gpu --junitxml=build/gpu-results.xml

gpu-bundle: ## one file that runs those tests on a GPU host with no network
	@$(PYTHON) tests/gpu/bundle/build.py $(BUNDLE)

gpu-rehearsal: gpu-bundle ## run that file on the CPU, with such a host's packages and no network
	@$(PYTHON312) scripts/install.py build/gpu-host gpu-host
	cd build && for device in none standin; do \
		unshare --net --map-root-user sh -c 'ip link set lo up && exec "$$@"' - \
		gpu-host/bin/python ../$(BUNDLE) --device=$$device --seconds=1800 || exit; done

lint: venv ## style, imports, types, and whether the stubs are stale
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy
	$(BIN)/mypy scripts
	$(BIN)/python scripts/generate_stubs.py --check

proto: venv ## regenerate the gRPC stubs
	$(BIN)/python scripts/generate_stubs.py

baseline: ## at a release: make today's protos the ones that `buf breaking` holds later ones to
	buf build proto --exclude-source-info -o proto/baseline.binpb

bench: venv-newest ## the benchmarks, beside vllm-router and NixlConnector
	@$(PYTHON) scripts/install.py .venv bench
	$(BIN)/python -m benchmarks

matrix: setup ## the longer cases on real engines: models, topologies, restarts, hosts, deployments
	$(BIN)/pytest -m matrix
	$(NEWEST)/pytest -m matrix

soak: venv ## a long run of real engines under faults
	$(BIN)/pytest -m soak

simulate: venv ## many seeds of the control plane's simulation
	$(BIN)/python -m tests.simulation --seeds 20000

secrets: $(SECRETS) ## random credentials for docker-compose.yml, unless they exist

# Containers read the files as other users, so the folder is what keeps them private.
$(SECRETS):
	@mkdir -p -m 700 $(@D)
	$(PYTHON) -c 'import secrets; print(secrets.token_urlsafe(32))' > $@
	@chmod 644 $@

.DELETE_ON_ERROR:
