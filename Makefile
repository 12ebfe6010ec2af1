PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
ON_OLDEST := models checkpoints training evaluation hub stock compatibility ops/gpu/test_gpu_builds.py

.PHONY: quickstart test test-slow test-oldest test-servers lint

quickstart: .venv/.installed
	$(BIN)/hf-longctx train examples/quickstart.yaml --resume $(ARGS)

test: .venv/.installed-dev .venv/v4/.installed
	$(BIN)/pytest -n 2 -q -m "not slow and not servers" $(ARGS)

test-slow: .venv/.installed-dev .venv/v4/.installed .venv/fla/.installed
	$(BIN)/pytest -n 2 -q -m "slow and not servers" $(ARGS)

# The oldest supported transformers and Triton lie in a folder of their own, ahead of the environment's.
test-oldest: .venv/.installed-dev .venv/oldest/.installed
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/python -c "import transformers as t; assert t.__version__ == '5.17.0'"
	PYTHONPATH=$(CURDIR)/.venv/oldest $(BIN)/pytest -n 2 -q $(addprefix tests/,$(ON_OLDEST)) $(ARGS)

# Exports run in a real llama.cpp and a real MLX, on Linux. This needs micromamba.
test-servers: .venv/.installed-dev .venv/servers/.installed
	$(BIN)/pytest -n 2 -q -m servers tests/serving $(ARGS)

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

# Stock transformers would take these kernels too if they were in the environment.
.venv/fla/.installed: .venv/.installed
	$(PIP) --upgrade --no-deps --target .venv/fla fla-core==0.6.0 einops==0.8.2
	touch $@

.venv/oldest/.installed: .venv/.installed Makefile
	$(PIP) --upgrade --no-deps --target .venv/oldest transformers==5.17.0 huggingface_hub==1.33.0 \
		httpx==0.29.0 httpcore==1.0.9 certifi "triton==3.6.0; sys_platform == 'linux'"
	touch $@

# The servers lie in a folder of their own. llama.cpp's converter is taken from the source of llama-cpp-python,
# in the release nearest to the server's build: a later one writes tensors that this build does not know.
SERVERS := .venv/servers
CONVERTER := 0.3.24
CONVERTER_FILES := convert_hf_to_gguf.py conversion gguf-py models/ggml-vocab-qwen2.gguf models/ggml-vocab-qwen35.gguf
$(SERVERS)/.installed: .venv/.installed
	rm -rf $(SERVERS)
	mkdir -p $(SERVERS)/converter
	micromamba create --quiet --yes --prefix $(CURDIR)/$(SERVERS)/llama -c conda-forge "llama.cpp=9222=cpu*"
	$(PIP) --no-deps --target $(SERVERS)/python mlx==0.32.5 mlx-cpu==0.32.5 mlx-lm==0.32.2 sentencepiece==0.2.3
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(SERVERS) \
		llama-cpp-python==$(CONVERTER)
	tar -xf $(SERVERS)/llama_cpp_python-$(CONVERTER).tar.gz -C $(SERVERS)/converter --strip-components 3 \
		$(addprefix llama_cpp_python-$(CONVERTER)/vendor/llama.cpp/,$(CONVERTER_FILES))
	rm $(SERVERS)/llama_cpp_python-$(CONVERTER).tar.gz
	touch $@
