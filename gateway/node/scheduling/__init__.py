"""Decides which models are loaded, and which request gets which slot. No I/O, so a simulation can drive it.

The `scheduler` takes events and gives commands. A request is a ticket (`entities`) in its model's `queue`,
until `dispatch` finds it a replica. `evict` makes room for a load, and `pause` for a more urgent request.
"""
