"""Runs work for a request on a leased backend, and on the next one if that fails.

`failover` makes one attempt: it waits for a lease and a slot, gives the work a `channel` to the backend, has
its tokens counted (`metering`), and gives the lease back however it ends. An attempt that does not finish
raises a `Setback`, and the table in `retry` says what follows. `accounting` holds a part of the key's budget
around all of a request's attempts.
"""
