PYTHON ?= python3
PHOTOS ?=
QUERY ?= a cat
BENCH ?= speed attention pixtral families startup accuracy bulk store server hostile parallel
BIN := .venv/bin
OPEN_CLIP_ENV ?= .venv-open-clip
CORE := setup.py pyproject.toml src/vitpack/backends/cpu/builds.py $(wildcard src/vitpack/backends/cpu/core/* src/vitpack/inputs/core/*)

.PHONY: demo test test-gpu test-install test-emulator test-open-clip bench bench-gpu clean

demo: .venv/demo
	$(BIN)/python examples/demo.py "$(QUERY)" "$(PHOTOS)"

test: .venv/test chromium
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile

# For the tests of `vitpack browse`. Without root or apt they are skipped, and say so.
.PHONY: chromium
chromium:
	@if [ -z "$$CHROMIUM" ] && ! command -v chromium >/dev/null && [ "$$(id -u)" = 0 ] && command -v apt-get >/dev/null; then \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium; fi

# On the GPU where there is one; else the kernels run under Triton's interpreter. Then they are
# compiled for each kind of card.
test-gpu: .venv/test
	ALL_CUDA_TESTS=1 $(BIN)/pytest tests/cuda
	$(BIN)/python tests/cuda/compile_kernels.py

# Into clean environments, two of them with CUDA builds of PyTorch: it needs 15 GB of free disk.
test-install: .venv/test
	$(BIN)/pytest -v tests/install

# Every build of the core on emulated processors. It needs Bochs (3.0 for all), which BOCHS may name.
test-emulator: .venv/test
	$(BIN)/pytest -v tests/emulator

# torchvision needs the CUDA build of PyTorch, so these get an environment of their own, of 6 GB.
test-open-clip: $(OPEN_CLIP_ENV)/ready
	PYTHONPATH=$(CURDIR)/src $(OPEN_CLIP_ENV)/bin/pytest tests/against_open_clip

# In the environment at hand, which needs a CUDA build of PyTorch and transformers.
bench-gpu:
	PYTHONPATH=src $(PYTHON) -m benchmarks.gpu

# The peers get an environment of their own, and Infinity, which needs older packages, another.
bench: .venv-bench/ready $(if $(findstring server,$(BENCH)),.venv-infinity/ready)
	.venv-bench/bin/python -m benchmarks $(BENCH)

clean:
	rm -rf .venv .venv-bench .venv-infinity .venv-open-clip build src/vitpack/backends/cpu/*.so

.venv/demo: $(CORE)
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements-dev.txt -e . scikit-image
	touch $@

.venv/test: $(CORE) requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements-dev.txt -e ".[ray,serve]"
	touch $@ .venv/demo

.venv-bench/ready: $(CORE) benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q -c requirements-dev.txt -r benchmarks/requirements.txt -e ".[serve]"
	touch $@

.venv-open-clip/ready: $(CORE) tests/against_open_clip/requirements.txt
	$(PYTHON) -m venv .venv-open-clip
	.venv-open-clip/bin/pip install -q -r tests/against_open_clip/requirements.txt -e .
	touch $@

.venv-infinity/ready:
	$(PYTHON) -m venv .venv-infinity
	.venv-infinity/bin/pip install -q torch==2.13.0 "infinity-emb[torch,server]==0.0.78" aiohttp pillow protobuf sentencepiece
	touch $@
