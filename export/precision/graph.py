"""The target-independent view of a converted fp32 model, and the plan that a target applies to it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import ClassVar

import numpy as np

TensorId = Hashable
Dataset = Sequence[Sequence[np.ndarray]]
"""Samples, each with one array for each model input."""

FP16_MAX = float(np.finfo(np.float16).max)


class OpKind(Enum):
    LAYER = auto()
    """A convolution or a matrix product with constant weights."""
    PRODUCT = auto()
    """Any other matrix product or convolution."""
    DATA_MOVEMENT = auto()
    """Its output values lie in its input's range: reshape, max pool, resize."""
    ELEMENTWISE = auto()
    """An activation, sum or product that is accurate in fp16."""
    SCAN = auto()
    FP32_ONLY = auto()
    """Accumulates values that fp16 cannot hold."""
    OTHER = auto()


class Fp16Scope(Enum):
    """What an fp16 file holds in fp16."""

    WEIGHTS = auto()
    LAYERS = auto()
    """Layers and products, and the data movement and elementwise ops that follow them."""
    ALL_OPS = auto()


@dataclass(frozen=True, eq=False)
class Layer:
    weight: np.ndarray
    """In the target's own layout."""
    weight_axes: tuple[int, int]
    """The axes of `weight` that hold output channels and input channels."""
    channel_axis: int
    """The channel axis of the layer's input and output tensors."""
    bias: np.ndarray | None = None
    """None if the op cannot take a bias."""
    groups: int = 1
    is_transposed: bool = False

    def get_filters(self) -> np.ndarray:
        """Return `weight` as (output channels, input channels per group, kernel taps)."""
        weight = np.moveaxis(self.weight, self.weight_axes, (0, 1))
        return weight.reshape(*weight.shape[:2], -1)

    def restore_layout(self, filters: np.ndarray) -> np.ndarray:
        """Return `filters` in the layout of `weight`. The inverse of `get_filters`."""
        shape = np.moveaxis(self.weight, self.weight_axes, (0, 1)).shape
        return np.ascontiguousarray(np.moveaxis(filters.reshape(shape), (0, 1), self.weight_axes))

    def expand_channels(self, values: np.ndarray) -> np.ndarray:
        """Return one value for each input channel in a shape that broadcasts against the filters."""
        filters_per_group = self.weight.shape[self.weight_axes[0]] // self.groups
        return values.reshape(self.groups, -1, 1).repeat(filters_per_group, 0)


@dataclass(frozen=True, eq=False)
class Op:
    """One op of the target's graph, with any bias addition or activation that runtimes fuse into it."""

    kind: OpKind
    inputs: Sequence[TensorId]
    """The computed tensors that it reads as data."""
    outputs: Sequence[TensorId]
    module_name: str = ""
    """The user's module that it came from, if the target's graph records that."""
    layer: Layer | None = None
    fan_in: float = 0
    """Multiply-adds for each output element."""
    supports_int8: bool = False
    has_int8_output: bool = False
    """Whether its int8 kernel writes int8. If not, it writes float."""
    has_bounded_output: bool = False
    """Whether a fused activation, such as ReLU6, prevents rescaling its output channels."""


@dataclass(frozen=True)
class Int8Format:
    """The int8 arithmetic that a target's runtimes accept."""

    symmetric_activations: bool = False
    weight_limit: int = 127
    """The largest weight magnitude of a layer that computes in int8."""
    scale_dtype: type[np.floating] = np.float32
    stores_int8_weights: bool = True
    """Whether a layer that computes in float can store int8 weights."""
    min_channels: int = 1
    """A layer with fewer input or output channels is slower in int8 than in float."""


@dataclass(frozen=True, eq=False)
class Quantization:
    """An activation's int8 encoding: x = (q - zero_point) * scale * channel_factors."""

    scale: float
    zero_point: int
    channel_factors: np.ndarray | None = None
    """Broadcasts against the tensor. It is applied in float, and its inverse is folded into the weights."""


@dataclass(frozen=True)
class QuantizedWeights:
    values: np.ndarray
    """int8, in the layout of `Layer.weight`."""
    scales: np.ndarray
    """One for each output channel."""
    bias: np.ndarray | None
    """float32."""


@dataclass(frozen=True)
class Int8Op:
    inputs: list[Quantization]
    output: Quantization | None


@dataclass(frozen=True)
class Plan:
    """What to convert in one file. Every other op stays in fp32."""

    fp16_ops: set[Op] = field(default_factory=set)
    int8_ops: dict[Op, Int8Op] = field(default_factory=dict)
    """In graph order. Ops that share a tensor's `Quantization` object share its int8 copy."""
    int8_weights: dict[Op, QuantizedWeights] = field(default_factory=dict)
    """Of each layer in `int8_ops`, and of float layers that only store their weights in int8."""


class PrecisionGraph(ABC):
    """A target's fp32 model. It describes its ops, runs them and applies plans; it decides nothing."""

    int8_format: ClassVar[Int8Format]
    fp16_scope: ClassVar[Fp16Scope]
    """With `ALL_OPS`, the float ops of an int8 file are in fp16 too."""

    ops: list[Op]
    """In topological order."""
    outputs: Sequence[TensorId]

    @abstractmethod
    def trace(self, tensors: Collection[TensorId], dataset: Dataset) -> Iterator[tuple[TensorId, np.ndarray]]:
        """Run the fp32 model.

        Args:
            tensors: The tensors to report.
            dataset: Inputs in PyTorch's layout.

        Returns:
            Each tensor with its value, once for each sample.
        """

    @abstractmethod
    def write(self, path: Path, plan: Plan) -> None:
        """Save a copy of the model with `plan` applied at `path`. Its inputs and outputs keep their types."""
