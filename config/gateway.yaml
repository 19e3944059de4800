# One machine with a chat, an embedding and a rerank model. It runs as it is:
#
#   llama-gateway serve --config config/gateway.yaml
#
# docs/reference/configuration.md has every key. Saving this file applies the change.

models:
  chat:
    source: hf:HuggingFaceTB/SmolLM2-135M-Instruct  # or hf:owner/repo:Q4_K_M, or a GGUF path
    aliases: [gpt-4o-mini]  # for tools with a fixed model name
    context: 4096           # tokens that one request may use
    slots: 4                # requests at once
    preload: true           # load at start, and stay loaded

  embed:
    source: hf:sentence-transformers/all-MiniLM-L6-v2
    keep_alive: 10m         # loads on first use, and leaves when idle for this long

  rerank:
    source: hf:cross-encoder/ms-marco-MiniLM-L6-v2
