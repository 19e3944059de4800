"""Chooses a checkpoint's recipe and writes the GGUF, with one tensor in memory at a time."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from gguf.utility import LocalTensor, SafetensorsLocal

from gateway.library.models.convert import bert, idefics, llama
from gateway.library.models.convert.recipe import CheckpointSettings, Floats, Recipe, Unconvertible, require

_FAMILIES = {"llama": llama.recipe, "idefics3": idefics.recipe, "bert": bert.recipe}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# llama.cpp adds positions and token types unquantized, and a score should not hang on a rounded head.
_EXACT = ("position_embd.", "token_types.", "cls.", "v.position_embd.", "v.patch_embd.")


def choose_recipe(folder: Path) -> Recipe:
    """Decide from the settings alone, so that a refusal costs no download of weights."""
    with _malformed_is_unconvertible():
        settings = CheckpointSettings.read(folder)
        family = settings.config.get("model_type", "unknown")
        require(family in _FAMILIES, f"its architecture is {family}, not one of {', '.join(_FAMILIES)}")
        require("quantization_config" not in settings.config, "its weights are already quantized")
        require(settings.tokenizer, "it has no tokenizer.json")
        return _FAMILIES[family](settings)


def write_gguf(recipe: Recipe, weights: list[Path], target: Path, report: Callable[[int, int], None]) -> None:
    """`report` gets the bytes written so far and the bytes in all."""
    with _malformed_is_unconvertible(), closing(recipe.metadata) as writer:
        kept = [
            (name, tensor, _precision(name, tensor.shape))
            for file in weights
            for theirs, tensor in _tensors_in(file).items()
            if (name := recipe.rename(theirs))
        ]
        present = {name.removesuffix(".weight") for name, _, _ in kept}
        for name in recipe.required:
            require(name in present, f"its weights lack the tensor {name}")

        total = 0
        for name, tensor, precision in kept:
            size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, precision))
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), size, precision)
            total += size
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()

        done = 0
        for name, tensor, precision in kept:
            data = gguf.quantize(recipe.rearrange(name, _load(name, tensor)), precision)
            writer.write_tensor_data(data)
            done += data.nbytes
            report(done, total)


def _tensors_in(file: Path) -> dict[str, LocalTensor]:
    """The library would read a header of any length into memory."""
    require(
        0 < np.fromfile(file, "<u8", 1).sum() <= _MAX_HEADER_BYTES,
        f"its {file.name} is not a safetensors file",
    )
    return SafetensorsLocal(file).tensors


def _load(name: str, tensor: LocalTensor) -> Floats:
    place = tensor.data_range
    require(tensor.dtype in ("F32", "F16", "BF16"), f"its tensor {name} is stored as {tensor.dtype}")
    require(
        place.offset + place.size <= place.filename.stat().st_size, f"its {place.filename.name} is cut short"
    )
    stored = np.fromfile(place.filename, np.uint8, place.size, offset=place.offset).reshape(
        *tensor.shape[:-1], -1
    )
    return gguf.dequantize(stored, GGMLQuantizationType[tensor.dtype]).reshape(tensor.shape)


def _precision(name: str, shape: tuple[int, ...]) -> GGMLQuantizationType:
    exact = len(shape) < 2 or name.startswith(_EXACT)
    block, _ = gguf.GGML_QUANT_SIZES[GGMLQuantizationType.Q8_0]
    return GGMLQuantizationType.F32 if exact or shape[-1] % block else GGMLQuantizationType.Q8_0


@contextmanager
def _malformed_is_unconvertible() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise Unconvertible(f"its files lack the key {error}") from error
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise Unconvertible(f"its files are malformed ({error})") from error
