"""Plans how a model runs: on which devices, with how much context, and with which flags.

`hardware` knows the free memory, and `allot` divides it between the models that could be loaded together.
`fitting` then finds the longest context within a model's portion, and moves layers to the CPU only if it
must. Sizes come from llama.cpp's own `estimator`, or from the header (`footprint`) where it cannot be asked.

`planning` ties these together. It yields a `Plan` for the scheduler, and a `Launch` for each command line.
"""
