PYTHON ?= python3
EXTRAS ?= test

# Named after the extras, so that asking for others installs them.
INSTALLED := .venv/installed-$(EXTRAS)
CUDA_VENV := .venv-cuda-$(notdir $(PYTHON))

.PHONY: demo test test-gpu-compile lint install

demo: $(INSTALLED)
	.venv/bin/python -m faceage_jax.main --config=configs/abc_swin.py

test: $(INSTALLED)
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder

# This needs JAX's CUDA plugin, which is large, so it has an environment of its own. It needs no GPU.
test-gpu-compile: $(CUDA_VENV)/installed
	$(CUDA_VENV)/bin/python -m pytest --numprocesses=2 tests/test_gpu_compile.py

lint: $(INSTALLED)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/python .ci/check_source.py
	shellcheck -x launch/*.sh .ci/run .ci/check-wheel

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install -c constraints.txt -e ".[$(EXTRAS)]"
	touch $@

$(CUDA_VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(CUDA_VENV)
	$(CUDA_VENV)/bin/python -m pip install -c constraints.txt -e ".[cuda,test]"
	touch $@
