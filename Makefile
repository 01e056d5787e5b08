PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
# The tests start hundreds of processes, each of which would compile litrig anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo lint test test-full test-hub test-cloud test-gpu test-slurm

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[dev]"
# litdata asks for torchvision, which the tests do not need and which would replace a CPU build of torch.
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps litdata
	touch $@

demo: install
	$(BIN)/litrig fit --config gpt-demo --run_dir runs/gpt-demo
	$(BIN)/litrig generate runs/gpt-demo --prompt "The return statement" --temperature 0.7 --seed 0

# mypy finds a package by its folder's name, and the checkout's folder may have any name.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p .types && ln -sfn .. .types/litrig
	cd .types && ../$(BIN)/mypy --config-file ../pyproject.toml -m litrig.cli \
		-p litrig.core -p litrig.lit_models -p litrig.datamodules -p litrig.callbacks -p litrig.workflows

test: lint
	$(BIN)/pytest -n 2

test-full: test
	$(BIN)/pytest -n 2 -m "slow and not hub and not gpu and not cloud"

test-hub: install
	$(BIN)/pytest -m hub

# In a folder of their own, because s3fs needs an older botocore than the boto3 of the dev extra does.
.venv/cloud: | install
	$(BIN)/python -m pip install --constraint constraints.txt --target $@ s3fs gcsfs gcp-storage-emulator

test-cloud: .venv/cloud
	PATH="$(CURDIR)/.venv/seaweedfs/bin:$$PATH" PYTHONPATH="$(CURDIR)/.venv/cloud" $(BIN)/pytest -m cloud

test-gpu: install
	$(BIN)/pytest -m gpu

test-slurm: install
	$(BIN)/pytest -m slurm
