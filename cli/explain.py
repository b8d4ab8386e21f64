"""`tumamba explain`."""

import itertools
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..runtimes.errors import TumambaError
from .terminal import print_line, track_progress

SUFFIX = ".gradcam.jpg"
SHORT_SIDE = 512


def explain(
    paths: Annotated[list[Path], typer.Argument(metavar="PHOTO...", help="Photos, or directories of them.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help=f"Receives NAME{SUFFIX} for each photo.")],
    model: Annotated[
        Path | None, typer.Option(metavar="CHECKPOINT", help="Default: the bundled tumamba-mobile.")
    ] = None,
    stage: Annotated[
        int | None, typer.Option(help="The encoder's stage, from 1, the finest. Default: the deepest.")
    ] = None,
) -> None:
    """Draw Grad-CAM heat maps of the regions that a model relies on."""
    if model is not None and model.suffix != ".safetensors":
        raise TumambaError(f"Grad-CAM needs gradients, and {model} has none. Pass a .safetensors checkpoint.")

    from PIL import Image

    from ..models.checkpoint import BUNDLED_CHECKPOINT, load_checkpoint
    from ..runtimes.images.decoding import find_photos, load_photo
    from ..train.gradcam import compute_photo_heatmap, draw_heatmap_comparison

    photos = [photo for photo in find_photos(paths) if not photo.name.endswith(SUFFIX)]
    if not photos:
        raise TumambaError(f"No photos found in {paths[0]}. Pass a photo or a directory of photos.")
    net = load_checkpoint(model or BUNDLED_CHECKPOINT)
    out.mkdir(parents=True, exist_ok=True)
    used_names: set[str] = set()
    for photo in track_progress(photos, len(photos), "Explaining"):
        try:
            rgb = load_photo(photo, min_side=max(SHORT_SIDE, net.config.size))
        except TumambaError as error:
            print_line(f"error: {error}", stderr=True)
            continue
        heatmap = compute_photo_heatmap(net, rgb, stage)
        names = itertools.chain([photo.stem], (f"{photo.stem}_{number}" for number in itertools.count(2)))
        name = next(name for name in names if name.casefold() not in used_names)
        used_names.add(name.casefold())
        Image.fromarray(draw_heatmap_comparison(rgb, heatmap)).save(out / f"{name}{SUFFIX}", quality=90)
        print_line(
            f"{photo}: {out / name}{SUFFIX}" + ("" if heatmap.any() else " (no region supports a tongue)")
        )
    if failure_count := len(photos) - len(used_names):
        sys.exit(f"{failure_count} of {len(photos)} photos failure_count; each is named above.")
