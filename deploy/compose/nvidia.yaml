# VARIANT=cuda docker compose -f compose.yaml -f nvidia.yaml up
services:
  gateway:
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
