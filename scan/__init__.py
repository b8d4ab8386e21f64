"""The scans of Mamba-1 and Mamba-2.

Shape letters: b batch, d channels, l length, n state size, g groups of channels that share B and C.
Mamba-2 divides the channels into h heads of p channels.
"""

from .chunk_op import chunk_scan
from .op import selective_scan

__all__ = ["chunk_scan", "selective_scan"]
