"""The handlers of the OpenAI, Anthropic and llama.cpp routes, and of the gateway's own."""
