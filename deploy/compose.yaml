# For trying kvstore on one machine. It has no tokens, so its ports open on loopback only.
#   docker compose -f deploy/compose.yaml up --build
# With `--profile gpu` before `up`, vLLM runs too.
name: kvstore

services:
  valkey:
    image: valkey/valkey:9.1-alpine
    command:
      [valkey-server, --port, "6379", --bind, 0.0.0.0, --save, "", --maxmemory, 2gb,
       --maxmemory-policy, allkeys-lru, --maxmemory-samples, "64", --protected-mode, "no"]

  kvstore:
    build: {context: .., dockerfile: deploy/Dockerfile}
    depends_on: [valkey]
    environment:
      KVSTORE_LISTEN: unix:///run/kvstore/kvstore.sock,0.0.0.0:50051
      KVSTORE_ALLOW_UNAUTHENTICATED: "true"
      KVSTORE_SOCKET_MODE: "660"
      KVSTORE_METRICS_LISTEN: 0.0.0.0:9410
      KVSTORE_HOST_MEMORY: 1GiB
      KVSTORE_DISK_PATH: /var/lib/kvstore/blocks
      KVSTORE_DISK_SIZE: ${DISK_SIZE:-10GiB}
      KVSTORE_REDIS_URL: redis://valkey:6379
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:9410:9410"]
    volumes: ["socket:/run/kvstore", "disk:/var/lib/kvstore"]
    mem_limit: 1552m
    read_only: true
    cap_drop: [ALL]
    # Longer than drain_timeout.
    stop_grace_period: 20s
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - >-
          import http.client as http; c = http.HTTPConnection('127.0.0.1:9410');
          c.request('GET', '/healthz'); raise SystemExit(c.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 60s

  vllm:
    profiles: [gpu]
    build: {context: .., dockerfile: deploy/Dockerfile.vllm}
    depends_on: [kvstore]
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --kv-transfer-config
      - >-
        {"kv_connector": "KVStoreConnector", "kv_connector_module_path": "kvstore.integrations.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"service": "unix:///run/kvstore/kvstore.sock", "name": "vllm"}}
    environment:
      VLLM_NO_USAGE_STATS: "1"
    group_add: ["10001"]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["socket:/run/kvstore:ro", "models:/root/.cache/huggingface"]
    shm_size: 2g
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]

volumes:
  socket:
  # Outlasts `down`. `down --volumes` deletes it.
  disk:
  models:
