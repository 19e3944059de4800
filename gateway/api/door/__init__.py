"""What every request passes on its way in and out, whatever its route.

`edge` authenticates it, applies its key's limits, runs the handler, and has the one exit, where it is
logged and any error is rendered. `bodies`, `stream` and `delivery` bound the memory and the time that a large
body or a slow reader can take from other keys.
"""
