PYTHON ?= python3
EXTRAS ?= test

# Named after the extras, so that asking for others installs them.
INSTALLED := .venv/installed-$(EXTRAS)

.PHONY: demo test lint install

demo: $(INSTALLED)
	.venv/bin/python -m faceage_jax.main --config=configs/abc_swin.py

test: $(INSTALLED)
	.venv/bin/python -m pytest --numprocesses=2 --dist=loadfile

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
