"""A real model that sees, and pictures to show it."""

import asyncio
import base64
import math
import random
import struct
import zlib

import gguf

from gateway.library.store import Store
from tests.support.served import ONE_THREAD

VISION = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
TILE = 512  # pixels
COLOURS = {"red": (255, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 255)}
QUESTION = "What colour is this image? Answer in one word."


def vision_model(folder, side=128):
    """At full size, a picture takes a minute. So its projector is a copy that looks at a coarser grid.

    It merges 2 by 2 patches into a token, and not 4 by 4. In a picture of one colour, neighbours are alike.
    """
    reader = gguf.GGUFReader(asyncio.run(Store().fetch(VISION, projector=True)))
    writer = gguf.GGUFWriter(folder / "mmproj.gguf", "clip")
    changes = {"image_size": side, "preproc_image_size": side, "scale_factor": 2}
    for name, field in reader.fields.items():
        if name.startswith("clip."):
            writer.add_key_value(name, changes.get(name.rpartition(".")[2], field.contents()), *field.types)
    for tensor in reader.tensors:
        data, kind = tensor.data, tensor.tensor_type
        if tensor.name == "v.position_embd.weight":
            step = TILE // side
            grid = data.reshape(math.isqrt(len(data)), -1, data.shape[1])
            data = grid[step // 2 :: step, step // 2 :: step].reshape(-1, data.shape[1])
        elif tensor.name == "mm.model.fc.weight":
            by_patch = gguf.dequantize(data, kind).reshape(len(data), 2, 2, 2, 2, -1)
            data, kind = by_patch.sum((2, 4)).reshape(len(data), -1), None
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return {
        "source": VISION,
        "mmproj": str(folder / "mmproj.gguf"),
        "context": 256,
        "slots": 1,
        "args": ONE_THREAD,
    }


def png(colour, width=64, height=64):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    if colour == "noise":  # which does not shrink
        rows = b"".join(b"\0" + random.Random(row).randbytes(3 * width) for row in range(height))
    else:
        rows = (b"\0" + bytes(COLOURS[colour]) * width) * height
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def png_base64(colour):
    return base64.b64encode(png(colour)).decode()


def png_url(colour):
    return f"data:image/png;base64,{png_base64(colour)}"
