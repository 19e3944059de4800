# A GPU server that a team shares. The keys come from the environment:
#
#   OPS_KEY=... APP_KEY=... llama-gateway serve --config config/team.yaml

host: 0.0.0.0

api_keys:
  - name: ops
    key_env: OPS_KEY
    admin: true               # may reload, unload and pull
  - name: app
    key_env: APP_KEY
    models: [coder, coder-quick, small, remote]
    priority: low             # its answers pause while others need the slots
    limits: {concurrent: 8, rate: 120/m, tokens: 20M/day}

anonymous:                    # the `ollama` command sends no key
  models: [small]
  limits: {concurrent: 2}

open: [metrics]               # Prometheus needs no key
max_loaded: 2                 # the least recently used model makes room

timeouts:
  drain: 5m                   # how long answers may run on after SIGTERM

models:
  coder:
    source: hf:Qwen/Qwen2.5-Coder-7B-Instruct-GGUF:Q4_K_M
    context: 32768
    replicas: 2               # on different GPUs where there are several
    preload: true
    args: [--cache-type-k, q8_0]  # passed to llama-server
    fallback: [small]         # when it cannot take a request

  coder-quick:                # the same processes, under another name
    base: coder
    overrides: {max_tokens: 512}

  small:
    source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
    overflow: truncate        # drop the oldest turns of a chat that is too long

  remote:                     # servers that someone else runs
    urls: ["http://gpu-1:8080", "http://gpu-2:8080"]
    kind: chat
