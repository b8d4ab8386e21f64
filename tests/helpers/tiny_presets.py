"""Each architecture at a size that tests can export and train."""

from dataclasses import replace

from tumamba.models.presets import get_preset

TINY_MAMBA = {"embedding": 8, "inner": 8, "state": 4}
TINY_SEGFORMER = {"widths": (8, 8, 16, 16), "heads": (1, 1, 2, 2), "decoder_width": 8}
TINY = {
    "tumamba": {"widths": (8, 8, 16), "patches": (8, 4), **TINY_MAMBA},
    "tumamba-mobile": {"encoder": "mobilenetv4_conv_small_035", "encoder_widths": (), **TINY_MAMBA},
    "unet": {"widths": (8, 8, 16), "patches": (0, 0)},
    "papu-tonseg": TINY_SEGFORMER,
    "segformer": TINY_SEGFORMER,
    "lraspp": {"encoder": "mobilenetv3_small_050"},
}


def get_tiny_preset(arch):
    return replace(get_preset(arch), size=64, **TINY.get(arch, {}))
