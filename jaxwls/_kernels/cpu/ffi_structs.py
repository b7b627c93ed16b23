"""Byte offsets in the structs of jaxlib's FFI header, and a check that they still hold."""

import re
from pathlib import Path

import jax

EXTENSION, API, CONTEXT, OPERANDS, RESULT_COUNT, RESULTS = 8, 16, 24, 72, 96, 112  # CallFrame
DTYPE, DATA, RANK, DIMS = 16, 24, 32, 40  # Buffer
KIND, METADATA = 8, 24  # Metadata_Extension
MAJOR, MINOR, TRAITS = 24, 28, 32  # Metadata
CREATE_ERROR, DESTROY_ERROR, SCHEDULE, THREADS = 48, 64, 136, 144  # Api

METADATA_QUERY = 1  # the kind of extension with which XLA asks a handler about itself
RESOURCE_EXHAUSTED = 8  # an error code
API_VERSION = (0, 3)

# The fields that each struct must start with, as patterns. XLA renames some that are not read here.
LEADING_FIELDS = {
    "CallFrame": "struct_size extension_start api ctx stage args rets",
    "Args": "struct_size extension_start size types args",
    "Rets": "struct_size extension_start size types rets",
    "Buffer": "struct_size extension_start dtype data rank dims",
    "Metadata_Extension": "extension_base metadata",
    "Metadata": "struct_size api_version traits",
    "Api_Version": "struct_size extension_start major_version minor_version",
    "Api": r"struct_size extension_start api_version internal_api Error_Create \w+ Error_Destroy"
    r"( \w+){8} ThreadPool_Schedule ThreadPool_NumThreads",
    "Error_Create_Args": "struct_size extension_start message errc",
    "ThreadPool_Schedule_Args": "struct_size extension_start ctx task data",
    "ThreadPool_NumThreads_Args": "struct_size extension_start ctx num_threads",
}


def installed_header() -> str:
    return Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text(encoding="utf-8")


def require_known_layout(header: str) -> None:
    """Reading a struct at the wrong offsets would crash the process."""
    code = re.sub("//.*", "", header)
    bodies = dict(re.findall(r"struct XLA_FFI_(\w+) \{([^}]*)\}", code))
    changed = [
        struct
        for struct, expected in LEADING_FIELDS.items()
        if not re.match(rf"{expected}\b", _field_names(bodies.get(struct, "")))
    ]
    if not re.search(rf"#define XLA_FFI_API_MAJOR {API_VERSION[0]}\b", code):
        changed.append("API_MAJOR")
    if changed:
        raise RuntimeError(
            f"jax {jax.__version__} has changed XLA_FFI_{changed[0]}, which the CPU kernels rely "
            'on. Upgrade jaxwls, install an older jax, or work within jaxwls.backend("portable")'
        )


def _field_names(body: str) -> str:
    return " ".join(name.removeprefix("XLA_FFI_") for name in re.findall(r"(\w+)\)?;", body))
