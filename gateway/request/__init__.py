"""A request, from what the client sent to what a backend gets.

It is a chain of frozen values (`stages`), each made from the one before:

    Request  --admission-->  Admitted  --preparation-->  Prepared

`admission` finds the model, applies its `presets`, reads the body and has its constraints checked.
`preparation` waits until the model's abilities are known, picks the `replicas` that can serve the request,
makes the backend's body with the pure edits of `edits`, and holds its `length` against the context. Nothing
changes that body afterwards: whatever needs another, such as a second try under a schema, makes a new value.

`leasing` then gets a backend for it, and another if that one fails.
"""
