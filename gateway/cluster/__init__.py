"""A front: a gateway that runs no model, and passes each request to one of many nodes.

Nodes are listed in the config or found through `kubernetes`. `polling` reads each one's /status into the
routing table, and `route` picks a node by hashing the conversation. So fronts agree without talking to each
other, a conversation returns to its cache, and a front has no state that a restart would lose.
"""
