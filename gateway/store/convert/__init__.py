"""Small Llama and BERT checkpoints to GGUF. Imports numpy, so it is for the worker process only."""
