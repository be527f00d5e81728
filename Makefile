PYTHON ?= python3
COLAB_PYTHON ?= python3.12
VENV ?= .venv
BIN = $(VENV)/bin
COLAB = PYTHON=$(COLAB_PYTHON) VENV=$(VENV)-colab PINS="--requirement tests/colab.txt" $(VENV)-colab/.cases
LIBRARIES = VENV=$(VENV)-libraries $(VENV)-libraries/.libraries

.PHONY: lab demo test test-colab test-libraries environments lint bench

lab: $(VENV)/.lab
	$(BIN)/jupyter lab notebooks/01-quickstart.ipynb $(ARGS)

demo: $(VENV)/.lab
	$(BIN)/flownb run notebooks/01-quickstart.ipynb --report build/quickstart.html
	@echo "The report is build/quickstart.html"

test: $(VENV)/.test
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pytest -n auto --dist loadfile $(ARGS)

# The cases, and a kernel, on the old versions that Colab has. Its Python is also our second one.
test-colab: $(VENV)/.test
	$(MAKE) $(COLAB)
	$(VENV)-colab/bin/pytest -n auto tests/proof/on_old_pins.py tests/kernel/test_kernel.py
	$(VENV)-colab/bin/pytest tests/kernel/test_front_ends.py tests/queue/test_export.py -k "Colab or sqlite"
	OTHER_PYTHON="$(abspath $(VENV)-colab/bin/python)" $(BIN)/pytest -n auto tests/cache/on_two_pythons.py

# PyTorch, DuckDB and the like are large, so they get an environment of their own.
test-libraries:
	$(MAKE) $(LIBRARIES)
	$(VENV)-libraries/bin/pytest -n auto --dist worksteal tests/libraries $(ARGS)

environments:
	$(MAKE) $(COLAB)
	$(MAKE) $(LIBRARIES)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/lint-imports

# The peers get an environment of their own, because they pin libraries that flownb also uses.
bench:
	$(MAKE) VENV=$(VENV)-bench $(VENV)-bench/.bench
	$(VENV)-bench/bin/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "flownb needs Python 3.11 or later. Name one with: make PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check $(PINS) --editable ".[$*]"
	touch $@
