"""Small Llama, Idefics3 and BERT checkpoints to GGUF. Imports numpy, so it is for the worker only."""
