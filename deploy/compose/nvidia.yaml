# docker compose -f compose.yaml -f nvidia.yaml up
services:
  gateway:
    build:
      args:
        BASE: ghcr.io/ggml-org/llama.cpp:server-cuda
    image: llama-gateway:0.1.0-cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
