"""The builds of llama.cpp on this machine: installing, compiling and choosing them."""
