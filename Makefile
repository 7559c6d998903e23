# CONDA= on the command line forces a plain venv.
CONDA ?= $(firstword $(foreach tool,micromamba mamba conda,$(shell command -v $(tool))))
BIN := .venv/bin
# Two test processes fill two cores, so idle BLAS and OpenMP threads must not spin.
# They start about 80 more, which should not each compile the package to bytecode.
PYTEST := OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest --nbval -n 2 --dist loadscope --no-loadscope-reorder

.PHONY: env lab demo test test-full test-languages lint notebooks score bench

env: .venv/.built

.venv/.built: environment.yml pyproject.toml
	rm -rf .venv
ifneq ($(CONDA),)
	$(CONDA) env create --yes --quiet --prefix "$(CURDIR)/.venv" --file environment.yml
else
	python3 -m venv .venv
	$(BIN)/pip install --quiet -e ".[dev,pocl]"
endif
	touch $@

lab: env
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --ServerApp.root_dir="$(CURDIR)" notebooks/01_tour.ipynb

demo: env
	$(BIN)/workbench demo

test: env
	$(PYTEST)

test-full: env
	$(PYTEST) --full

# With these tools missing, it fails where `make test` would skip. CUDA's tests run if there is a GPU.
test-languages: env
	$(BIN)/pip install --quiet "triton>=3.6"
	WORKBENCH_TEST_LANGUAGES="c neon glsl triton" $(PYTEST) --full tests/backends/languages notebooks/10_languages.ipynb

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

score: env
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m benchmarks.score

bench: env
	$(BIN)/pip install --quiet -e ".[bench]"
	$(BIN)/python -m benchmarks

# Run the notebooks again and save their outputs, which nbval compares against.
notebooks: env
	$(BIN)/jupyter nbconvert --to notebook --execute --inplace notebooks/*.ipynb \
		--ExecutePreprocessor.record_timing=False --ExecutePreprocessor.store_widget_state=False

export PATH := $(CURDIR)/$(BIN):$(PATH)
