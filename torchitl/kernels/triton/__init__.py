"""The Triton back end. docs/gpu.md describes its paths.

Nothing here reads a value back, so every choice that depends on the data is made inside a kernel.
No kernel uses atomics, so results repeat exactly.
"""

try:
    import triton  # noqa: F401
except ImportError as error:
    raise RuntimeError(
        "the triton back end needs the triton package, which comes with torch for CUDA on Linux; "
        "use_backend('torch') works on every device"
    ) from error
