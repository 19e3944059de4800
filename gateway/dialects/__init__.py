"""The shape of each API: where it keeps prompts and constraints, and how its streams end. All pure.

There is no universal message model. A route that llama-server speaks has a `Dialect` (`base`), which reads
only what the gateway needs and passes the rest on. Anthropic's Messages, OpenAI's Responses and Ollama's API
are translated to one of those and back, so that checks, retries and resumes exist once.
"""
