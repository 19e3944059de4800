"""What a request needs from whoever serves it, be that a node's own backends or a front's nodes.

A request states its `demand` to a `Fleet`, and gets a `Lease` on a backend (`base`). Both roles offer the
same, so retries and resumes are written once. `prefix` recognises a conversation that returns, and `blame`
finds the request that crashes backends.
"""
