"""The names of devices and dtypes. Needs no torch."""

DEVICES = ("cpu", "cuda")
DOUBLE_DTYPES = ("float64", "complex128")
# Each low precision, with the double precision that stands for it in declarations.
LOW_DTYPES = {"float32": "float64", "complex64": "complex128", "bfloat16": "float64", "float16": "float64"}
DTYPES = (*DOUBLE_DTYPES, *LOW_DTYPES)


def double_of(dtype: str) -> str:
    return LOW_DTYPES.get(dtype, dtype)


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
