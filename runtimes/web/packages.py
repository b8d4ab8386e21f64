"""The pinned npm packages of the browser runtimes, downloaded once into the cache."""

import base64
import hashlib
import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
import urllib.request
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from ..errors import TumambaError
from ..utils.files import get_cache_directory, open_atomic

DEFAULT_REGISTRY = "https://registry.npmjs.org/"
DOWNLOAD_TIMEOUT_S = 60


@dataclass(frozen=True)
class Package:
    """An npm package. `integrity` is the registry's digest of its tarball, and `files` are served from it."""

    name: str
    version: str
    license: str
    integrity: str
    files: tuple[str, ...]

    @property
    def directory_name(self) -> str:
        return self.name.removeprefix("@").replace("/", "-")

    @property
    def label(self) -> str:
        return f"{self.name} {self.version}"


ONNXRUNTIME_WEB = Package(
    "onnxruntime-web",
    "1.31.1",
    "MIT",
    "sha512-5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw==",
    (
        "dist/ort.wasm.min.mjs",
        "dist/ort.webgpu.min.mjs",
        *(
            f"dist/ort-wasm-simd-threaded{build}.{kind}"
            for build in ("", ".asyncify")
            for kind in ("mjs", "wasm")
        ),
    ),
)
LITERT_JS = Package(
    "@litertjs/core",
    "2.5.3",
    "Apache-2.0",
    "sha512-PlGmbMOq9WitX7FO0jhbdJw9GthatsyuCQXjTt/wJZo0FLaw48q4tz8IwqgqCIkviYGr9OFDL1kCnN4nzWoyJQ==",
    (
        "dist/index.js",
        *(
            f"wasm/litert_wasm{build}_internal.{kind}"
            for build in ("", "_compat", "_threaded")
            for kind in ("js", "wasm")
        ),
    ),
)
LITERT_WASM_UTILS = Package(
    "@litertjs/wasm-utils",
    "2.5.3",
    "Apache-2.0",
    "sha512-4fJiw6tBQnIs+0jH/OQ16nYOiSl8/+zZnn5h2ul8aTKHi05sVqZW580Tmk78pC2kT39A9OYBVdFawteZ/sI1kQ==",
    ("dist/index.js",),
)
# The targets that run in a browser, each with a loader in static/runtimes.js. The runtime is listed first.
PACKAGES_BY_TARGET = {"onnx": (ONNXRUNTIME_WEB,), "litert": (LITERT_JS, LITERT_WASM_UTILS)}
# Workers have no import maps, so this bare specifier is rewritten on extraction.
BARE_IMPORT, RELATIVE_IMPORT = b'from "@litertjs/wasm-utils"', b'from "../litertjs-wasm-utils/index.js"'


def get_vendor_files(targets: Iterable[str], log: Callable[[str], None]) -> dict[str, Path | bytes]:
    """Return the runtimes' files, downloading the packages that are not cached.

    Args:
        targets: Keys of PACKAGES_BY_TARGET.
        log: Receives a message for each download.

    Returns:
        Each file by its URL path, and a list of the packages' licenses.
    """
    packages = [package for target in sorted(set(targets)) for package in PACKAGES_BY_TARGET[target]]
    files: dict[str, Path | bytes] = {
        f"vendor/{package.directory_name}/{path.name}": path
        for package in packages
        for path in fetch_package(package, log)
    }
    notice = "".join(f"{package.label}: {package.license} license\n" for package in packages)
    return files | {"vendor/NOTICE.txt": notice.encode()}


def fetch_package(package: Package, log: Callable[[str], None]) -> list[Path]:
    """Return the cached copies of `package.files`, after downloading and verifying the tarball if needed."""
    directory = get_cache_directory() / "npm" / f"{package.directory_name}-{package.version}"
    paths = {name: directory / name.rpartition("/")[2] for name in package.files}
    if not all(path.is_file() for path in paths.values()):
        log(f"Downloading {package.label}, once")
        with tarfile.open(fileobj=io.BytesIO(_download_tarball(package, directory))) as archive:
            for member in archive:
                path = paths.get(member.name.removeprefix("package/"))
                if path and (content := archive.extractfile(member)):
                    with open_atomic(path) as stream:
                        stream.write(content.read().replace(BARE_IMPORT, RELATIVE_IMPORT))
    return list(paths.values())


def _download_tarball(package: Package, directory: Path) -> bytes:
    try:
        npm = shutil.which("npm")
        tarball = _download_with_npm(package, npm) if npm else _download_without_npm(package)
    except (OSError, ValueError, HTTPException) as error:
        raise TumambaError(
            f"Cannot download {package.label} from the npm registry ({error}). Set NPM_CONFIG_REGISTRY to a "
            f"mirror, or copy {directory.parent} from a machine that has run this command."
        ) from error
    actual = f"sha512-{base64.b64encode(hashlib.sha512(tarball).digest()).decode()}"
    if actual != package.integrity:
        raise TumambaError(
            f"The download of {package.label} has integrity {actual}, expected {package.integrity}. "
            "Check npm's registry setting."
        )
    return tarball


def _download_with_npm(package: Package, npm: str) -> bytes:
    """npm applies all of its configuration: the registry, credentials, proxies and certificates."""
    with tempfile.TemporaryDirectory() as directory:
        command = [npm, "pack", f"{package.name}@{package.version}", "--pack-destination", directory]
        options = ["--loglevel=error", "--ignore-scripts", "--fetch-retries=0", "--no-update-notifier"]
        process = subprocess.run([*command, *options], capture_output=True, text=True, errors="replace")
        if process.returncode:
            raise OSError(process.stderr.strip().partition("\n")[0])
        return next(Path(directory).iterdir()).read_bytes()


def _download_without_npm(package: Package) -> bytes:
    """Use the registry in npm's environment variable, or else the one in ~/.npmrc."""
    npmrc = Path.home() / ".npmrc"
    settings = npmrc.read_text(errors="replace") if npmrc.is_file() else ""
    registries = [
        DEFAULT_REGISTRY,
        *re.findall(r"""^\s*registry\s*=\s*["']?([^\s"']+)""", settings, re.MULTILINE),
        *(value for name, value in os.environ.items() if name.lower() == "npm_config_registry" and value),
    ]
    file_name = f"{package.name.rpartition('/')[2]}-{package.version}.tgz"
    url = f"{registries[-1].rstrip('/')}/{package.name}/-/{file_name}"
    with urllib.request.urlopen(url, timeout=DOWNLOAD_TIMEOUT_S) as response:
        return response.read()
