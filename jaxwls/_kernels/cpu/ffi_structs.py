"""Byte offsets in the structs of jaxlib's include/xla/ffi/api/c_api.h, which a test compares."""

EXTENSION, API, CONTEXT, OPERANDS, RESULT_COUNT, RESULTS = 8, 16, 24, 72, 96, 112  # CallFrame
DTYPE, DATA, RANK, DIMS = 16, 24, 32, 40  # Buffer
KIND, METADATA = 8, 24  # Metadata_Extension
MAJOR, MINOR, TRAITS = 24, 28, 32  # Metadata
DESTROY_ERROR, SCHEDULE, THREADS = 64, 136, 144  # Api

METADATA_QUERY = 1  # the kind of extension with which XLA asks a handler about itself
API_VERSION = (0, 3)
