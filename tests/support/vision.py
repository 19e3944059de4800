"""A real model that sees, and pictures to show it."""

import base64
import struct
import zlib

VISION = "hf:HuggingFaceTB/SmolVLM-256M-Instruct"
COLOURS = {"red": (255, 0, 0), "green": (0, 160, 0), "blue": (0, 0, 255)}
QUESTION = "What colour is this image? Answer in one word."


def vision_model(**changes):
    return {"source": VISION, "context": 2048, "slots": 1} | changes


def png(colour, width=256, height=64):
    """Of one colour. The longer side is scaled to four tiles, so a strip costs far less than a square."""

    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    rows = (b"\0" + bytes(COLOURS[colour]) * width) * height
    chunks = chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b"")
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def png_base64(colour, **size):
    return base64.b64encode(png(colour, **size)).decode()


def png_url(colour, **size):
    return f"data:image/png;base64,{png_base64(colour, **size)}"
