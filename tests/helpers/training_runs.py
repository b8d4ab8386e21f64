"""Generated data sets and tiny settings for tests of `tumamba train`."""

import zlib

from drawn_photos import draw_photo
from PIL import Image

TINY_SWITCHES = ["widths=8,8,16", "patches=8,4", "embedding=8", "inner=8", "state=2"]
TINY_OPTIONS = {"arch": "tumamba", "size": 64, "batch": 2, "switches": TINY_SWITCHES}
TINY_FLAGS = ["--arch=tumamba", "--size=64", "--batch=2", *(f"--set={switch}" for switch in TINY_SWITCHES)]


def write_dataset(root, count=12):
    """The first pixel depends on the directory's name, so differently named sets share no photo."""
    for directory in ("images", "masks"):
        (root / directory).mkdir(parents=True)
    for index in range(count):
        photo, mask = draw_photo(96, 72, left=0.05 + 0.4 * index / count)
        photo.putpixel((0, 0), tuple(zlib.crc32(root.name.encode()).to_bytes(4, "big")[:3]))
        photo.save(root / "images" / f"{index}.png")
        Image.fromarray(mask).save(root / "masks" / f"{index}.png")
    return root


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def assert_runs_equal(actual, expected):
    for name in ("best.safetensors", "last.safetensors", "history.csv"):
        assert (actual / name).read_bytes() == (expected / name).read_bytes(), name


def interrupt_at_step(monkeypatch, step):
    from tumamba.train.trainer import Trainer

    train_step = Trainer.train_step

    def train_or_interrupt(self, *arguments):
        if self.step == step:
            raise KeyboardInterrupt
        return train_step(self, *arguments)

    monkeypatch.setattr(Trainer, "train_step", train_or_interrupt)
