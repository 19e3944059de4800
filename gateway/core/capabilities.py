"""What one replica can do, as learned from it when it loads."""

from dataclasses import dataclass

from gateway.core.template_traits import TemplateTraits

_NO_HABITS = TemplateTraits()


@dataclass(frozen=True, slots=True)
class Capabilities:
    n_ctx: int  # tokens that one request may use; 0 where a server of OpenAI's API does not say
    slots: int
    n_vocab: int | None = None
    trained_context: int | None = None
    width: int = 0  # of the model's embeddings, if the server tells
    template_bytes: int = 0
    identity: str = ""  # of its build and vocabulary
    seed: int | None = None  # that it uses for a request without one, unless that is random
    vision: bool = False
    token_types: bool = False  # a reranker that takes documents as core/token_types.py spells them
    speculation: str = ""  # the kinds that the gateway has turned on, as `--spec-type` names them
    lowered_batch: bool = False  # the gateway has set `--batch-size` below llama-server's default
    shared_kv: bool = False
    kv_tokens: int | None = None  # of a shared cache, if known. It may hold more than one request can use
    traits: TemplateTraits = _NO_HABITS
    overflows_at: int = 0  # the server's own context, where it refuses a prompt and gives its count
    llama_cpp: bool = True  # else it has only OpenAI's API: no grammar, prefill, tokenizer or template
