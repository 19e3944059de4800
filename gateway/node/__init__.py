"""A node: the gateway that runs llama-server processes itself, or reaches servers that others run.

The `catalog` turns the config into an `entry` for each model, fetches its files and has its memory planned.
`rollout` gives that plan to the scheduler (`scheduling`), which alone decides what loads and which request
runs where. The `pool` carries out its commands: it hands a request its `lease`, or has the `supervisor` start
a replica, whose process is one of the `instances`. A load belongs to the pool and never to the request that
caused it, so a client that leaves cancels nothing.
"""
