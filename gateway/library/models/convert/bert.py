"""The recipe for uncased BERT models: sentence embedders and cross-encoders."""

import gguf

from gateway.library.models.convert.recipe import (
    CheckpointSettings,
    Recipe,
    Unconvertible,
    require,
    standard_name,
    transformer,
)


def recipe(settings: CheckpointSettings) -> Recipe:
    config = settings.config
    settings.expect(hidden_act="gelu", position_embedding_type="absolute", is_decoder=False)
    pooling = _pooling(settings)

    writer = transformer("bert", config)
    writer.add_layer_norm_eps(config.get("layer_norm_eps", 1e-12))
    writer.add_causal_attention(False)
    writer.add_pooling_type(pooling)
    _add_tokenizer(writer, settings)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, config["num_hidden_layers"])

    def rename(name: str) -> str | None:
        module, _, part = name.removeprefix("bert.").rpartition(".")
        if part == "position_ids" or module.startswith("cls."):  # a buffer; the masked-word head
            return None
        if head := {"pooler.dense": "cls", "classifier": "cls.output"}.get(module):
            return f"{head}.{part}" if pooling is gguf.PoolingType.RANK else None
        part = {"gamma": "weight", "beta": "bias"}.get(part, part)  # names from TensorFlow
        return standard_name(names, f"{module}.{part}")

    required = ["token_embd", f"blk.{config['num_hidden_layers'] - 1}.ffn_down"]
    if pooling is gguf.PoolingType.RANK:
        required += ["cls", "cls.output"]
    return Recipe(writer, rename, required)


def _pooling(settings: CheckpointSettings) -> gguf.PoolingType:
    match settings.config.get("architectures"):
        case ["BertForSequenceClassification"]:
            labels = len(settings.config.get("id2label", ())) or settings.config.get("num_labels", 2)
            require(labels == 1, f"it is a classifier with {labels} labels, and a reranker has one")
            return gguf.PoolingType.RANK
        case ["BertModel" | "BertForMaskedLM"]:
            return _embedding_pooling(settings)
        case other:
            raise Unconvertible(f"its architecture {other} neither embeds nor reranks")


def _embedding_pooling(settings: CheckpointSettings) -> gguf.PoolingType:
    for module in settings.modules:
        step = module["type"].rpartition(".")[2]
        require(step in ("Transformer", "Pooling", "Normalize"), f"llama.cpp cannot run its {step} module")
        require(step != "Pooling" or settings.pooling, "its pooling settings are not in 1_Pooling")
    if not settings.pooling:
        return gguf.PoolingType.MEAN  # as sentence-transformers does for a bare encoder
    modes = [
        value if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in settings.pooling.items()
        if key.startswith("pooling_mode") and value
    ]
    match modes:
        case ["mean" | "mean_tokens"]:
            return gguf.PoolingType.MEAN
        case ["cls" | "cls_token"]:
            return gguf.PoolingType.CLS
    raise Unconvertible(f"it pools by {modes}, and the converter knows mean and CLS pooling")


def _add_tokenizer(writer: gguf.GGUFWriter, settings: CheckpointSettings) -> None:
    match settings.tokenizer:
        case {
            "model": {"continuing_subword_prefix": "##", "max_input_chars_per_word": _},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "normalizer": {"type": "BertNormalizer"} as normalizer,
        }:
            require(
                normalizer["lowercase"] and normalizer.get("strip_accents") is not False,
                "its tokenizer keeps case or accents, which llama.cpp's WordPiece folds",
            )
        case _:
            raise Unconvertible("its tokenizer is not WordPiece")

    tokens, types = settings.vocabulary()
    writer.add_tokenizer_model("bert")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([_piece(token, kind) for token, kind in zip(tokens, types, strict=True)])
    writer.add_token_types(types)
    writer.add_token_type_count(settings.config.get("type_vocab_size", 2))
    for role, add in (
        ("cls", writer.add_bos_token_id),
        ("sep", writer.add_eos_token_id),
        ("sep", writer.add_sep_token_id),
        ("unk", writer.add_unk_token_id),
        ("pad", writer.add_pad_token_id),
        ("mask", writer.add_mask_token_id),
    ):
        add(tokens.index(settings.special_token(role) or f"[{role.upper()}]"))
    # A rerank pair must come out as [CLS] query [SEP] document [SEP].
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    writer.add_add_sep_token(False)


def _piece(token: str, kind: gguf.TokenType) -> str:
    """WordPiece marks the pieces that continue a word; llama.cpp marks those that start one."""
    if kind is not gguf.TokenType.NORMAL:
        return token
    return token[2:] if token.startswith("##") else f"▁{token}"
