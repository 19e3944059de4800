"""Checks a request's grammar, schemas and parameters, and later the answer against them.

llama-server trusts its input: a grammar or a sampler setting can abort it or hang it, and it leaves parts of
a schema out in silence. So the `checker` admits each constraint first, and returns a `contract`: what the
backend gets, and what the answer must obey. The analyses in `gbnf` and `schema` are pure. They run in the
`sandbox`, since their input is untrusted, and their verdicts are cached.
"""
