"""Keeps conversations from being read twice, and keeps one key from reusing another's.

llama-server holds the state of a prompt in a *slot*, and goes on from whatever prefix it finds there. How
much it found shows in its counts and in its speed, and it has no notion of who asked. So the gateway turns
the server's own cache off and tells it which slot to use for each request.

`slots` knows whose conversation is in each slot, and plans the moves before a request: what to save, what to
erase and what to restore. `manager` carries them out for one backend, through `slot_api`. Saved states lie in
two tiers, `memory` and then a `folder`, behind `tiers`. A state is found by its prompt's prefix `hashes`,
only under the `spec` that it was computed under, and only by its owner. `costs` says when copying beats
reading. `cache` is what a node sees of all this, and `misses` explains why a prompt was read again.

An *owner* is an API key, or everyone if `prompt_cache.share` is set. Where a state cannot be kept apart, the
prompt is read again: privacy beats warmth.
"""
