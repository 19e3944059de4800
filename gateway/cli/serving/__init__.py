"""`llama-gateway serve`, and the process around the gateway: sockets, descriptors, memory, signals."""
