"""The recipes for Idefics3 models, such as SmolVLM: a Llama, and a SigLIP encoder as its projector."""

from dataclasses import replace

import gguf

from gateway.library.models.convert import llama
from gateway.library.models.convert.recipe import (
    CheckpointSettings,
    Recipe,
    require,
    require_layers,
    standard_name,
)

_TEXT = "model.text_model."
_SIGHT = ("model.vision_model.", "model.connector.")
# llama.cpp writes these around the tiles of an image, whatever the vocabulary holds.
_MARKERS = ("<fake_token_around_image>", "<global-img>", "<row_1_col_1>")


def recipe(settings: CheckpointSettings) -> Recipe:
    settings.expect(architectures=["Idefics3ForConditionalGeneration"])
    config = settings.config["text_config"]
    require(config.get("model_type") == "llama", f"its text model is {config.get('model_type')}, not llama")
    # The inner name is left over from training, and the outer model owns the output layer.
    config = config | {
        "architectures": ["LlamaForCausalLM"],
        "tie_word_embeddings": settings.config.get("tie_word_embeddings", False),
    }
    inner = replace(settings, config=config)
    inner.expect(use_resampler=False, qk_layer_norms=False)
    text = llama.recipe(inner)

    def rename(name: str) -> str | None:
        return None if name.startswith(_SIGHT) else text.rename(name.replace(_TEXT, "model.", 1))

    return replace(text, rename=rename, projector=_projector(settings))


def _projector(settings: CheckpointSettings) -> Recipe:
    config, images = settings.config["vision_config"], settings.preprocessor
    replace(settings, config=config).expect(hidden_act="gelu_pytorch_tanh", num_channels=3)
    require(images, "it has no preprocessor_config.json")
    for step in ("do_resize", "do_rescale", "do_normalize", "do_image_splitting"):
        require(
            images.get(step, True), f"its images are prepared without {step}, which llama.cpp always does"
        )
    tile, layers = config["image_size"], require_layers(config)
    require(images["max_image_size"]["longest_edge"] == tile, "its tiles are not of its encoder's size")
    added = {token["content"] for token in settings.tokenizer.get("added_tokens", [])}
    for marker in _MARKERS:
        require(marker in added, f"its tokenizer lacks {marker}")

    writer = gguf.GGUFWriter(None, "clip")
    writer.add_type(gguf.GGUFType.MMPROJ)
    writer.add_clip_has_vision_encoder(True)
    writer.add_clip_projector_type(gguf.VisionProjectorType.IDEFICS3)
    writer.add_vision_block_count(layers)
    writer.add_vision_embedding_length(config["hidden_size"])
    writer.add_vision_feed_forward_length(config["intermediate_size"])
    writer.add_vision_head_count(config["num_attention_heads"])
    writer.add_vision_attention_layernorm_eps(config.get("layer_norm_eps", 1e-6))
    writer.add_vision_use_gelu(True)
    writer.add_vision_patch_size(config["patch_size"])
    writer.add_vision_image_size(tile)
    writer.add_uint32("clip.vision.preproc_image_size", images["size"]["longest_edge"])
    writer.add_vision_image_mean([float(each) for each in images["image_mean"]])
    writer.add_vision_image_std([float(each) for each in images["image_std"]])
    writer.add_vision_projector_scale_factor(settings.config.get("scale_factor", 2))
    writer.add_vision_projection_dim(settings.config["text_config"]["hidden_size"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, layers)

    def rename(name: str) -> str | None:
        return standard_name(names, name) if name.startswith(_SIGHT) else None

    required = ["v.patch_embd", "v.position_embd", f"v.blk.{layers - 1}.ffn_down", "v.post_ln", "mm.model.fc"]
    return Recipe(writer, rename, required)
