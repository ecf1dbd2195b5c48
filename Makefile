PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PROTOC := .venv-proto/bin/python -m grpc_tools.protoc -Ikvstore/wire=proto

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench proto check-proto

demo: $(VENV)/.examples
	$(BIN)/kvstore launch -n 2 -s 1 -- $(BIN)/python examples/digits.py --store dist_sync

test: $(VENV)/.test .venv-proto/.installed
	$(BIN)/python -m pytest -n 3 -q

lint: $(VENV)/.test $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.test $(VENV)/.bench
	$(BIN)/python -m benchmarks all --save

proto: .venv-proto/.installed
	$(PROTOC) --python_out=. --pyi_out=. proto/kvstore.proto

check-proto: .venv-proto/.installed
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && \
	$(PROTOC) --python_out="$$fresh" --pyi_out="$$fresh" proto/kvstore.proto && \
	for file in kvstore/wire/kvstore_pb2.py kvstore/wire/kvstore_pb2.pyi; do \
		diff "$$file" "$$fresh/$$file" || { echo "$$file is stale: run make proto"; exit 1; }; \
	done
	.venv-proto/bin/python kvstore/wire/kvstore_pb2.py  # it loads on the oldest protobuf too

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	touch $@

# An old generator, in an environment of its own: its code loads on every later protobuf.
.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/python -m pip install --quiet grpcio-tools==1.62.3 'setuptools<80'
	touch $@
