"""What the gateway costs, measured beside its peers. `python -m benchmarks` runs it all."""
