"""Prints the type and bus id of each of ggml's devices, which `llama-server --list-devices` leaves out.

A script, since it loads the GPU drivers: `python -I ggml_devices.py LIBGGML FOLDER_OF_BACKENDS`.
"""

import ctypes
import json
import os
import sys

_INTEGRATED = 2


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("bus", ctypes.c_char_p),
        ("rest", ctypes.c_char * 1024),
    )


def main(library: str, backends: str) -> None:
    ggml = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    ggml.ggml_backend_load_all_from_path(os.fsencode(backends))
    found = {}
    for index in range(ggml.ggml_backend_dev_count()):
        device, said = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index))), _Properties()
        ggml.ggml_backend_dev_get_props(device, ctypes.byref(said))
        found[said.name.decode()] = [(said.bus or b"").decode().lower(), said.type == _INTEGRATED]
    print(json.dumps(found), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
