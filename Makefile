BIN := .venv/bin
RELEASED_PROTO := tests/data/released_proto.binpb
export PATH := $(CURDIR)/.tools/bin:$(PATH)
# Tests start hundreds of services, and each would compile the whole package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu gpu-kit test-vllm test-deploy test-oldest soak lint proto snapshot redis
.PHONY: bench bench-peers bench-scaling bench-fleets bench-policy bench-quantized bench-vllm
.PHONY: bench-quotas test-sglang bench-sglang bench-agents bench-disk bench-quantized-vllm
.PHONY: bench-lookups bench-redis-memory always

demo: .venv/ready
	@$(BIN)/kvstore demo $(ARGS)

test: lint redis
	-@scripts/install-tool grpcurl
	-@scripts/install-tool valkey-server
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

test-vllm: redis
	scripts/vllm-python 0.33.0 -m pytest -n 2 --dist loadgroup tests/test_integrations/test_vllm $(ARGS)
	scripts/vllm-python 0.35.0 -m pytest -n 2 tests/test_integrations/test_vllm/test_scheduler*.py

test-sglang: redis
	scripts/sglang-python -m pytest -n 2 tests/test_integrations/test_sglang $(ARGS)

test-deploy: .venv/ready
	@for tool in helm kube-apiserver etcd prometheus docker-compose valkey-server; do \
		scripts/install-tool $$tool || exit; done
	$(BIN)/pytest tests/deploy $(ARGS)

soak: .venv/ready redis
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

test-gpu: .venv/ready redis
	$(BIN)/python scripts/gpu/check.py gpu-results --no-kit $(ARGS)

gpu-kit:
	@$(or $(PYTHON),python3) scripts/gpu/kit.py

test-oldest: redis
	scripts/oldest-python -m pytest $(ARGS)

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@if scripts/install-tool buf; then echo buf lint and breaking; \
		buf lint && buf breaking --against $(RELEASED_PROTO); else echo "skipping buf"; fi

bench: .venv/ready redis
	@$(BIN)/kvstore bench $(ARGS)

bench-peers: .venv/ready redis
	$(BIN)/python benchmarks/peers.py

bench-lookups: .venv/ready redis
	$(BIN)/python benchmarks/lookups.py

bench-disk: .venv/ready
	@scripts/install-tool fio
	$(BIN)/python benchmarks/disk.py $(ARGS)

bench-scaling: .venv/ready redis
	$(BIN)/python benchmarks/scaling.py $(ARGS)

bench-redis-memory: .venv/ready redis
	@scripts/install-tool valkey-server
	$(BIN)/python benchmarks/redis_memory.py $(ARGS)

bench-fleets: .venv/ready redis
	PYTHONPATH=tests $(BIN)/python benchmarks/fleets.py $(ARGS)

bench-policy: .venv/ready
	PYTHONPATH=tests $(BIN)/python benchmarks/policy.py $(ARGS)

bench-quotas: .venv/ready
	PYTHONPATH=tests $(BIN)/python benchmarks/quotas.py $(ARGS)

bench-quantized: .venv/ready redis
	$(BIN)/python benchmarks/quantized.py $(ARGS)

bench-quantized-vllm: .venv/ready redis
	VLLM_LOGGING_LEVEL=ERROR scripts/vllm-python 0.33.0 benchmarks/quantized_vllm.py \
		--kvstore $(BIN)/kvstore $(ARGS)

bench-vllm: redis
	scripts/vllm-python 0.33.0 benchmarks/hashing.py
	PYTHONPATH=tests VLLM_LOGGING_LEVEL=ERROR scripts/vllm-python 0.33.0 benchmarks/vllm_serving.py
	PYTHONPATH=tests VLLM_LOGGING_LEVEL=ERROR scripts/vllm-python 0.33.0 benchmarks/vllm_hints.py

bench-sglang: redis
	PYTHONPATH=tests scripts/sglang-python -W ignore benchmarks/sglang_serving.py $(ARGS)

# The first line builds vLLM once, where two engines would both try to.
bench-agents: .venv/ready redis
	@scripts/vllm-python 0.33.0 -c ''
	PYTHONPATH=tests $(BIN)/python benchmarks/agents.py $(ARGS)

proto:
	scripts/generate-stubs

snapshot: .venv/ready
	$(BIN)/python tests/test_surface.py >tests/data/public_surface.txt
	@scripts/install-tool buf
	buf build --exclude-source-info --output $(RELEASED_PROTO)

redis:
	@scripts/install-tool redis-server

# Naming a Python or a build of torch installs again, since .venv/ may have another.
.venv/ready: pyproject.toml requirements/dev.txt $(if $(PYTHON)$(TORCH),always)
	@scripts/install-venv
	@touch $@
