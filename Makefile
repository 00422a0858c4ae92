PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# The versions that the checks and the documented figures use. The package itself allows others.
TORCH ?= torch==2.14.1 torchvision==0.29.1

PRESET ?= small

.PHONY: install demo paper test lint export check-export notebooks bench bench-quality bench-default docs

install: .venv/notebooks.stamp

# One stamp for each extra in settings.ini.
.venv/%.stamp: settings.ini pyproject.toml setup.py
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable '.[notebooks,$*]'
	touch $@

demo: install
	mkdir -p outputs/digits
	$(BIN)/papermill nbs/04_classification.ipynb outputs/digits/04_classification.ipynb --log-output -p dataset digits

test: lint check-export notebooks
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2

lint: .venv/dev.stamp
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

export: .venv/dev.stamp
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	$(BIN)/nbdev-export

# Exports into an empty copy, so that a stale module shows as well as a changed one.
check-export: .venv/dev.stamp
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs pyproject.toml "$$copy" \
	&& (cd "$$copy" && $(BIN)/nbdev-export) \
	&& diff -r -x __pycache__ -x py.typed -x published bayes_transfer "$$copy/bayes_transfer" \
	|| { echo "bayes_transfer/ is not the export of nbs/. Run: make export"; exit 1; }

notebooks: .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

paper: install
	mkdir -p outputs
	$(BIN)/papermill nbs/07_paper.ipynb outputs/07_paper.ipynb --log-output -p preset $(PRESET)

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks.speed $(ONLY)

bench-quality: install
	$(BIN)/python -m benchmarks.quality $(ONLY)

bench-default: install
	$(BIN)/python -m benchmarks.unpinned $(ONLY)

# From a copy without nbdev's directives, which quarto would take for its own.
docs:
	@command -v quarto >/dev/null || { echo "Install quarto (quarto.org, or conda-forge) first."; exit 1; }
	rm -rf _proc _docs && mkdir -p _proc/outputs
	cp -r _quarto.yml README.md docs nbs _proc && cp -r outputs/small outputs/kept _proc/outputs
	find _proc/nbs -name '*.ipynb' -exec sed -i.orig -e '/"#| export\\n",/d' \
		-e 's/"#| default_exp /"# Exported as bayes_transfer./' {} +
	quarto render _proc && mv _proc/_site _docs
