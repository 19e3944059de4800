"""The `models` and `engines` in the cache on disk, and how they get there. `store` is the way in.

Downloads, conversions and installs run as a `job` in a `worker` process, so that their libraries and their
memory stay out of the gateway. A job holds a file lock and works in a scratch folder, and its result is moved
into place whole. So several gateways can share a cache, and a kill leaves nothing half done.
"""
