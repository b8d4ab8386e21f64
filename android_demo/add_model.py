"""Copy the LiteRT and ONNX models of a bundle from `tumamba export` into an Android app."""

import argparse
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from tumamba.runtimes import get_kernel_library_path
from tumamba.runtimes.bundle.check import read_device_check
from tumamba.runtimes.bundle.manifest import (
    MANIFEST_NAME,
    Artifact,
    Manifest,
    get_verified_artifact_path,
    read_manifest,
    to_json,
)
from tumamba.runtimes.errors import TumambaError
from tumamba.runtimes.runners.litert import requires_delegate

DEMO_DIRECTORY = Path(__file__).parent
DEMO_ASSETS = DEMO_DIRECTORY / "app/src/main/assets"
RUNTIMES = ("litert", "onnx")
IMAGE_TASKS = ("tongue", "classification", "segmentation")


def add_model(bundle: Path, assets: Path, runtimes: Sequence[str] = RUNTIMES) -> Manifest:
    """Verify a bundle's files, and then replace an app's model with them.

    Args:
        bundle: The bundle directory.
        assets: The app's src/main/assets. ONNX Runtime's kernel library goes to the adjacent jniLibs.
        runtimes: The export targets whose artifacts are copied.

    Returns:
        The app's manifest, which lists only the copied artifacts.
    """
    manifest = read_manifest(bundle)
    manifest.artifacts = [
        artifact
        for artifact in manifest.artifacts
        if artifact.target in runtimes and verify_artifact(bundle, artifact)
    ]
    if not manifest.artifacts:
        raise TumambaError(
            f"{bundle} has no {' or '.join(runtimes)} artifact for Android. "
            f"Export it with `--to {','.join(runtimes)}`."
        )
    for artifact in manifest.artifacts:
        read_device_check(bundle, manifest, artifact)
    # The bundle's own copy is never used: the library is code, and a bundle is only data.
    library = get_kernel_library_path("android-arm64")

    destination = assets / "tumamba"
    if destination.resolve() == bundle.resolve():
        raise TumambaError(f"{bundle} is the app's own copy. Export to a directory outside the app.")
    file_names = list_file_names(manifest)
    has_model = (destination / MANIFEST_NAME).exists()
    stale_names = list_file_names(read_manifest(destination)) - file_names if has_model else set()
    destination.mkdir(parents=True, exist_ok=True)
    for name in file_names:
        shutil.copyfile(bundle / name, destination / name)
    (destination / MANIFEST_NAME).write_bytes(to_json(manifest, indent=2))
    for name in stale_names:
        (destination / name).unlink(missing_ok=True)

    app_library = assets.absolute().parent / "jniLibs/arm64-v8a" / library.name
    if any(artifact.target == "onnx" for artifact in manifest.artifacts):
        app_library.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(library, app_library)
    else:
        app_library.unlink(missing_ok=True)
    return manifest


def verify_artifact(bundle: Path, artifact: Artifact) -> bool:
    """Check an artifact's SHA-256, and return whether the app's runtimes can load it."""
    path = get_verified_artifact_path(bundle, artifact)
    if artifact.target == "litert" and requires_delegate(path.read_bytes()):
        print(f"Skipped {path}: the app cannot load its delegate. Export it without `--lowering fused`.")
        return False
    return True


def list_file_names(manifest: Manifest) -> set[str]:
    """Return the names of the manifest's artifacts and check tensors."""
    check = manifest.check
    names = {name for artifact in manifest.artifacts for name in (artifact.file, *artifact.check_outputs)}
    return names | {*check.inputs, *check.outputs, *check.scales}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument(
        "--assets", type=Path, default=DEMO_ASSETS, help="your app's src/main/assets (default: the demo's)"
    )
    parser.add_argument("--runtime", choices=RUNTIMES, help="copy only this runtime's files (default: both)")
    arguments = parser.parse_args()
    runtimes = [arguments.runtime] if arguments.runtime else RUNTIMES
    try:
        manifest = add_model(arguments.bundle, arguments.assets, runtimes)
    except (TumambaError, OSError) as error:
        sys.exit(f"Error: {error}")
    for artifact in manifest.artifacts:
        print(f"Added {arguments.assets / 'tumamba' / artifact.file} ({artifact.size_bytes / 1e6:.1f} MB)")
    if manifest.task not in IMAGE_TASKS:
        print(f"The bundle has task={manifest.task}, so only the benchmark can run it.")
    if arguments.assets == DEMO_ASSETS:
        print(
            f"Next, in {DEMO_DIRECTORY}: {'gradlew' if sys.platform == 'win32' else './gradlew'} installDebug"
        )


if __name__ == "__main__":
    main()
