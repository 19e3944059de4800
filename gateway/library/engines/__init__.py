"""The builds of llama.cpp on this machine: installing, compiling and choosing them.

An engine is a folder in the cache. It is made elsewhere, run once, and only then moved into place, and it
never changes afterwards, since a backend may be running from it. `engines` says which one a config's choice
stands for; `install` and `source` run in the worker process, and `build` in the command that asked for it.
"""
