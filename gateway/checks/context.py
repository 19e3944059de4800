"""The error for a prompt that does not fit."""

from gateway.core.capabilities import Capabilities
from gateway.core.errors import Code, GatewayError


def overflow(
    model: str, param: str, tokens: int | None, capabilities: Capabilities, most: int, estimated: bool = False
) -> GatewayError:
    """Agents compact their history only if they recognise the wording, so it holds each one's phrase.

    Claude Code looks for "prompt is too long: N tokens > M maximum", LiteLLM for "exceeds the available
    context size", and Codex for the code.
    """
    counts = f": {tokens} tokens > {most} maximum" if tokens else ""
    advice = "Shorten it"
    trained = capabilities.trained_context or 0
    if capabilities.n_ctx < trained and (tokens or 0) < trained:
        advice += f", or raise the model's `context` (it was trained for {trained} tokens)"
    message = (
        f"prompt is too long{counts}{' (an estimate)' if estimated else ''}. `{param}` exceeds the "
        f"available context size of model '{model}', {capabilities.n_ctx} tokens. {advice}."
    )
    return GatewayError(
        Code.CONTEXT_LENGTH_EXCEEDED, message, param=param, n_prompt_tokens=tokens, n_ctx=capabilities.n_ctx
    )
