"""The recipe for Llama models with a byte-level BPE tokenizer."""

import gguf

from gateway.core.types import Json
from gateway.library.models.convert.recipe import (
    CheckpointSettings,
    Floats,
    Recipe,
    Unconvertible,
    require,
    standard_name,
    transformer,
)


def recipe(settings: CheckpointSettings) -> Recipe:
    config = settings.config
    settings.expect(
        architectures=["LlamaForCausalLM"],
        hidden_act="silu",
        rope_scaling=None,
        rope_interleaved=False,
        attention_bias=False,
        mlp_bias=False,
    )
    # Transformers 5 moved rope_theta and rope_scaling under one key.
    rope = config.get("rope_parameters") or {}
    require(rope.get("rope_type", "default") == "default", f"it uses {rope.get('rope_type')} rope scaling")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    head_size = config.get("head_dim") or config["hidden_size"] // heads

    writer = transformer("llama", config)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_rope_dimension_count(head_size)
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10_000))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])
    _add_tokenizer(writer, settings)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tied = config.get("tie_word_embeddings", False)
    # Without `output`, llama.cpp would tie the embeddings of a model that was not trained so.
    required = ["token_embd", "output_norm", *([] if tied else ["output"])]
    required.append(f"blk.{config['num_hidden_layers'] - 1}.ffn_down")

    def rename(name: str) -> str | None:
        unused = name.endswith(".rotary_emb.inv_freq") or (tied and name == "lm_head.weight")
        return None if unused else standard_name(names, name)

    def rearrange(name: str, tensor: Floats) -> Floats:
        # Transformers rotates the two halves of a head against each other; llama.cpp rotates neighbours.
        if name.endswith((".attn_q.weight", ".attn_k.weight")):
            halves = tensor.reshape(-1, 2, head_size // 2, tensor.shape[1])
            return halves.swapaxes(1, 2).reshape(tensor.shape)
        return tensor

    return Recipe(writer, rename, required, rearrange)


def _add_tokenizer(writer: gguf.GGUFWriter, settings: CheckpointSettings) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_pre_tokenizer(settings.tokenizer))
    tokens, types = settings.vocabulary()
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    merges = settings.tokenizer["model"]["merges"]
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in merges])

    require(settings.special_token("eos"), "its tokenizer names no end-of-sequence token")
    for role, add in (
        ("bos", writer.add_bos_token_id),
        ("eos", writer.add_eos_token_id),
        ("unk", writer.add_unk_token_id),
        ("pad", writer.add_pad_token_id),
    ):
        if token := settings.special_token(role):
            add(tokens.index(token))
    writer.add_add_bos_token(_adds_bos(settings))
    if template := settings.chat_template or settings.tokenizer_config.get("chat_template"):
        writer.add_chat_template(template)


def _pre_tokenizer(tokenizer: Json) -> str:
    """llama.cpp's name for the way that this tokenizer splits text. A wrong one degrades output unseen."""
    model = tokenizer["model"]
    splitter = tokenizer.get("pre_tokenizer") or {}
    plain = not (tokenizer.get("normalizer") or model.get("byte_fallback") or model.get("ignore_merges"))
    if plain and model.get("type") == "BPE":
        match splitter.get("pretokenizers", [splitter]):
            case [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            ]:
                return "smollm"
    raise Unconvertible("its tokenizer is not the byte-level BPE of SmolLM, the one that the converter knows")


def _adds_bos(settings: CheckpointSettings) -> bool:
    after = settings.tokenizer.get("post_processor") or {}
    steps = [step for step in after.get("processors", [after]) if step and step["type"] != "ByteLevel"]
    match steps:
        case [] | [{"single": [{"Sequence": _}]}]:
            return bool(settings.tokenizer_config.get("add_bos_token"))
        case [{"single": [{"SpecialToken": {"id": first}}, {"Sequence": _}]}]:
            require(first == settings.special_token("bos"), f"its tokenizer starts every text with {first}")
            return True
    raise Unconvertible("its tokenizer wraps text in tokens that llama.cpp would not add")
