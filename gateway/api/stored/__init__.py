"""Stored responses: `previous_response_id`, `item_reference`, and the threads of Messages.

A turn is two entries under its key: the response, and the input that was new in it, which names the turn
before. So a chain takes room in proportion to its length, and a reference keeps only the response alive.

`turns` reads and writes those entries. `stores` keeps them within a size and an age. When it is full, the
key that holds most loses the entry that it used longest ago, so no key can push out a smaller one.
"""
