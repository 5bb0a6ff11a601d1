# uv finds or fetches the Python of .python-version. PYTHON=3.13 chooses another.
UV := .uv/bin/uv
# Comparisons with SPAMS and squidpy skip unless PEERS=1 installs them.
RUN := $(UV) run --locked $(if $(PYTHON),--python $(PYTHON)) $(if $(PEERS),--group peers)

.PHONY: book test test-files data lint outputs benchmarks wheel-check

book: $(UV)  ## Run the chapters and build _build/html
	$(RUN) cisi book

test: $(UV)  ## Run the tests and validate the stored outputs
	$(RUN) pytest

test-files: $(UV)  ## Run only the tests of files and commands, as for a second PYTHON
	$(RUN) pytest tests/io tests/cli tests/pipeline tests/released tests/test_manual.py -k "not squidpy"

data: $(UV)  ## Download the real data that the book uses
	$(RUN) cisi data --download

lint: $(UV)  ## Check style and types
	$(RUN) --group lint ruff check
	$(RUN) --group lint ruff format --check
	$(RUN) --group lint mypy

outputs: $(UV)  ## Refresh the stored outputs, of all chapters or of CHAPTERS="03 12"
	$(RUN) python -m tests.store_outputs $(CHAPTERS)

benchmarks: $(UV)  ## Measure the published figures, of all topics or of TOPICS="solver"
	$(RUN) --group peers python -m benchmarks $(TOPICS)

wheel-check: $(UV)  ## Build the wheel and use it outside the checkout
	$(RUN) python tests/check_wheel.py $(UV)

$(UV):
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet "uv>=0.14"
