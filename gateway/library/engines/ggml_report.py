"""Prints what llama-server does not: its CPU kernels, and the bus id and type of each of its devices.

A script, since it loads the GPU drivers and may meet an illegal instruction. It takes the path of libllama,
and the server's folder.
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
    ggml = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)  # libllama, which brings ggml with it
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    ggml.llama_print_system_info.restype = ctypes.c_char_p
    os.chdir(backends)  # ggml looks for them here, as the server's does beside the server
    ggml.ggml_backend_load_all()
    found = {}
    for index in range(ggml.ggml_backend_dev_count()):
        device, said = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index))), _Properties()
        ggml.ggml_backend_dev_get_props(device, ctypes.byref(said))
        bus = (said.bus or b"").decode().lower()
        found[said.name.decode()] = {"bus": bus, "integrated": said.type == _INTEGRATED}
    print(json.dumps([ggml.llama_print_system_info().decode(), found]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
