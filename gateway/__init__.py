"""A gateway for llama.cpp servers."""
