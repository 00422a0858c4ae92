PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
export JUPYTER_PREFER_ENV_PATH := 1
unexport PYTHONDONTWRITEBYTECODE

PRESET ?= small

.PHONY: install lab lock demo paper test test-lowest lint export check-export notebooks docs \
	tables check-gpu bench bench-quality bench-default bench-budget bench-next bench-tasks \
	bench-export bench-groups bench-against bench-labelling bench-embeddings bench-recipes

install: .venv/notebooks.stamp

# The tests import a fraction of what is installed, and compile that as they go.
COMPILE := --compile
.venv/dev.stamp: COMPILE := --no-compile

# One stamp for each extra in settings.ini. The build uses the locked setuptools too.
.venv/%.stamp: settings.ini pyproject.toml setup.py requirements.lock
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c requirements.lock setuptools
	$(BIN)/pip install --quiet -c requirements.lock $(COMPILE) --no-build-isolation --editable '.[notebooks,export,$*]'
	touch $@

# Keeps the versions that still fit. `make lock UPGRADE=--upgrade` takes the newest.
lock:
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile setup.py --all-extras --universal --python-version 3.11 $(UPGRADE) \
		--quiet --no-annotate --custom-compile-command 'make lock' -o requirements.lock

# GPU containers often have no user but root.
lab: install
	$(BIN)/jupyter lab --ServerApp.root_dir=. --allow-root $(OPTIONS) nbs/index.ipynb

demo: install
	mkdir -p outputs/digits
	$(BIN)/papermill nbs/04_classification.ipynb outputs/digits/04_classification.ipynb --log-output -p dataset digits

test: check-export
	$(MAKE) --jobs 2 lint notebooks
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The tests again, on the lowest versions that settings.ini declares. It downloads another torch.
test-lowest: .venv/dev.stamp
	$(BIN)/uv venv --quiet --allow-existing --no-project --python $(BIN)/python .venv/lowest
	$(BIN)/uv pip install --quiet --no-config --python .venv/lowest --resolution lowest-direct \
		--editable '.[notebooks,formats,export,cluster]' 'pytest>=8' 'pytest-xdist>=3.6' 'hypothesis>=6.100' 'torchmetrics>=1.4'
	OMP_NUM_THREADS=1 .venv/lowest/bin/pytest --numprocesses 2

lint: .venv/dev.stamp
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports

export: .venv/dev.stamp
	$(BIN)/ruff format .
	$(BIN)/nbdev-clean
	find bayes_transfer -name '*.py' -delete  # or a module would outlive its notebook
	find bayes_transfer -name __pycache__ -prune -exec rm -r {} + && find bayes_transfer -empty -type d -delete
	$(BIN)/nbdev-export

# Exports into an empty copy, so that a stale module shows as well as a changed one.
check-export: .venv/dev.stamp
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -r nbs pyproject.toml "$$copy" \
	&& (cd "$$copy" && $(BIN)/nbdev-export) \
	&& diff -r -x __pycache__ -x py.typed -x published -x static bayes_transfer "$$copy/bayes_transfer" \
	|| { echo "bayes_transfer/ is not the export of nbs/. Run: make export"; exit 1; }

notebooks: .venv/dev.stamp
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2

paper: install
	mkdir -p outputs
	$(BIN)/papermill nbs/07_paper.ipynb outputs/07_paper.ipynb --log-output -p preset $(PRESET)

# With the interpreter at hand, and no network: it installs nothing.
check-gpu:
	$(PYTHON) -m benchmarks.gpu

bench: .venv/bench.stamp
	$(BIN)/python -m benchmarks.speed $(ONLY)

bench-recipes: .venv/bench.stamp
	$(BIN)/python -m benchmarks.usual_recipes $(ONLY)

bench-quality: install
	$(BIN)/python -m benchmarks.quality $(ONLY)

tables: install
	$(BIN)/python -m benchmarks.pages

bench-budget: install
	$(BIN)/python -m benchmarks.budget $(ONLY)

bench-next: install
	$(BIN)/python -m benchmarks.next_week $(ONLY)

bench-tasks: install
	$(BIN)/python -m benchmarks.other_tasks $(ONLY)

bench-export: install
	$(BIN)/python -m benchmarks.exports

bench-groups: install
	$(BIN)/python -m benchmarks.hidden_groups $(ONLY)

bench-labelling: install
	$(BIN)/python -m benchmarks.labelling $(ONLY)

bench-embeddings: install
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.embeddings

bench-against: install
	$(BIN)/python -m benchmarks.against $(or $(COMMIT),HEAD)

bench-default: install
	$(BIN)/python -m benchmarks.unpinned $(ONLY)

# From a copy, since nbdev builds only the folder that it is given, and the site links the records.
docs: .venv/dev.stamp
	@command -v quarto >/dev/null || { echo "Install quarto (quarto.org, or conda-forge) first."; exit 1; }
	rm -rf build/site _docs && mkdir -p build/site/outputs
	cp -r _quarto.yml pyproject.toml README.md CHANGELOG.md docs nbs build/site
	cp -r outputs/small outputs/long outputs/kept build/site/outputs
	$(BIN)/jupyter execute --inplace build/site/nbs/reference.ipynb
	cd build/site && touch nbdev.yml && $(BIN)/nbdev-docs --path . --n-workers 0
	mv build/site/_docs _docs
