"""The named architectures."""

from ..runtimes.errors import TumambaError
from .lraspp import LRASPPConfig
from .net import ModelConfig
from .segformer import SegFormerConfig
from .tumamba import TUMambaConfig

PRESETS: dict[str, ModelConfig] = {
    config.arch: config
    for config in (
        TUMambaConfig(arch="tumamba", size=512),
        TUMambaConfig(
            arch="tumamba-mobile",
            size=224,
            encoder="mobilenetv4_conv_small.e2400_r224_in1k",
            encoder_widths=(16, 32, 32, 64, 64, 128, 96, 96, 96, 96, 192, 256, 192, 192, 192, 192, 128),
            widths=(16, 32, 48, 128),
            decoder="light",
            patches=(0, 0, 1),
            embedding=32,
            inner=16,
            state=4,
        ),
        TUMambaConfig(arch="unet", size=512, mamba=False, fusion=False),
        SegFormerConfig(arch="papu-tonseg", size=512, parallel=True, eca=True, progressive=True),
        SegFormerConfig(arch="segformer", size=512),
        LRASPPConfig(arch="lraspp", size=256),
    )
}


def get_preset(arch: str) -> ModelConfig:
    """Look up `arch` in `PRESETS`."""
    if arch not in PRESETS:
        raise TumambaError(f"Unknown architecture {arch!r}. Choose from {', '.join(PRESETS)}.")
    return PRESETS[arch]
