"""Where the installed package keeps the kernel library of each platform."""

from pathlib import Path

from ..errors import TumambaError
from ..utils.process import get_host_platform

LIBRARY_DIRECTORY = Path(__file__).with_name("lib")


def list_kernel_libraries() -> dict[str, Path]:
    """Return the installed libraries by platform name. A checkout that was never installed has none."""
    return {path.parent.name: path for path in sorted(LIBRARY_DIRECTORY.glob("*/*tumamba_kernels.*"))}


def get_kernel_library_path(platform: str | None = None) -> Path:
    """Return the library to pass to ONNX Runtime's `register_custom_ops_library`.

    Args:
        platform: "linux-x86_64", "linux-arm64", "android-arm64", "macos-arm64" or "windows-x86_64". The
            default is this machine's.

    Returns:
        The library's path in the installed package.

    Raises:
        TumambaError: There is no library for `platform`.
    """
    libraries, name = list_kernel_libraries(), platform or get_host_platform()
    if name not in libraries:
        hint = f"It has {', '.join(libraries)}." if libraries else "Install it with pip, which builds them."
        raise TumambaError(f"tumamba has no kernel library for platform={name!r}. {hint}")
    return libraries[name]
