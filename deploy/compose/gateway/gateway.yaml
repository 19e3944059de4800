# Saved changes take effect at once.
open: [metrics]  # Prometheus scrapes without a key
models:
  chat:
    source: hf:HuggingFaceTB/SmolLM2-135M-Instruct
    preload: true
