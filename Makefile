PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
ON_OLDEST := models checkpoints training evaluation hub stock compatibility ops/test_gpu_builds.py

.PHONY: quickstart test test-slow test-oldest lint

quickstart: .venv/.installed
	$(BIN)/hf-longctx train examples/quickstart.yaml --resume $(ARGS)

test: .venv/.installed-dev .venv/v4/.installed
	$(BIN)/pytest -n 2 -q -m "not slow" $(ARGS)

test-slow: .venv/.installed-dev .venv/v4/.installed
	$(BIN)/pytest -n 2 -q -m slow $(ARGS)

# The oldest supported transformers and Triton lie in a folder of their own, ahead of the environment's.
test-oldest: .venv/.installed-dev .venv/oldest/.installed
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -c "import transformers as t; assert t.__version__ == '5.17.0'"
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -n 2 -q $(addprefix tests/,$(ON_OLDEST)) $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(PIP) -c constraints.txt torch==2.13.0
	$(PIP) -c constraints.txt -e ".[plot]"
	touch $@

.venv/.installed-dev: .venv/.installed
	$(PIP) -c constraints.txt -e ".[dev]"
	touch $@

# Exports are also opened in transformers 4.
.venv/v4/.installed: .venv/.installed
	$(PIP) --upgrade --no-deps --target .venv/v4 transformers==4.57.6 huggingface_hub==0.36.0 tokenizers==0.22.1 \
		requests urllib3 charset_normalizer idna certifi
	touch $@

.venv/oldest/.installed: .venv/.installed Makefile
	$(PIP) --upgrade --no-deps --target .venv/oldest transformers==5.17.0 huggingface_hub==1.33.0 \
		httpx==0.29.0 httpcore==1.0.9 certifi "triton==3.6.0; sys_platform == 'linux'"
	touch $@
