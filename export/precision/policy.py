"""The interface of the fp16 and int8 policies, which decide for every target what goes to low precision."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import IntEnum
from functools import cached_property

import numpy as np

from .calibration import ChannelKey, ChannelStatistics, collect_statistics
from .graph import Dataset, Op, Plan, PrecisionGraph


class Level(IntEnum):
    """A layer's precision, from lowest to highest."""

    LOW = 0
    LOW_WEIGHTS = 1
    """Computes in float, from weights that are stored in int8."""
    FLOAT = 2


Levels = Mapping[Op, Level]


def get_channel_key(op: Op, tensor: object) -> ChannelKey:
    """Return the key of the statistics of `tensor`, which `op` reads or writes."""
    return tensor, op.layer and op.layer.channel_axis


class Policy(ABC):
    """Turns a level for each layer into a plan for one target.

    Args:
        graph: The target's fp32 model.
        dataset: The calibration inputs.
    """

    def __init__(self, graph: PrecisionGraph, dataset: Dataset) -> None:
        self.graph, self.dataset = graph, dataset
        self.layers = [op for op in graph.ops if op.layer]
        self.producers = {tensor: op for op in graph.ops for tensor in op.outputs}

    @cached_property
    def statistics(self) -> dict[ChannelKey, ChannelStatistics]:
        """Of each layer's input, the output of each layer and product, and the policy's own tensors."""
        keys = {get_channel_key(op, op.inputs[0]) for op in self.layers}
        keys |= {get_channel_key(op, op.outputs[0]) for op in self.graph.ops if op.fan_in}
        return collect_statistics(self.graph, keys | self._list_calibrated_tensors(), self.dataset)

    @abstractmethod
    def _list_calibrated_tensors(self) -> set[ChannelKey]:
        """Return the further tensors whose statistics the policy needs."""

    @abstractmethod
    def get_default_levels(self) -> dict[Op, Level]:
        """Return each layer's level in the first plan to try."""

    @abstractmethod
    def create_plan(self, levels: Levels, refine: bool = False) -> Plan:
        """Build a plan.

        Args:
            levels: A level for each layer, and for any other op that must stay in float.
            refine: Trade some speed for accuracy in the layers that stay in low precision.

        Returns:
            The plan.
        """

    @abstractmethod
    def estimate_noise(self, op: Op) -> dict[Level, np.ndarray]:
        """Return the variance that a refined layer adds to each output channel, at each level below FLOAT."""

    @abstractmethod
    def find_overflowing_layers(self) -> set[Op]:
        """Return the layers at or after which an op stays in fp32, whatever the levels, to avoid overflow."""

    def get_input_statistics(self, op: Op) -> ChannelStatistics:
        """Return the statistics of the first input of `op`."""
        return self.statistics[get_channel_key(op, op.inputs[0])]

    @cached_property
    def multiply_adds(self) -> dict[Op, float]:
        """Of each layer and product. Scans are not counted."""
        keys = {op: get_channel_key(op, op.outputs[0]) for op in self.graph.ops if op.fan_in}
        return {op: op.fan_in * math.prod(self.statistics[key].shape) for op, key in keys.items()}

    def compute_share(self, ops: Iterable[Op]) -> float:
        """Return the fraction of the model's multiply-adds that `ops` perform."""
        return sum(self.multiply_adds.get(op, 0) for op in ops) / (sum(self.multiply_adds.values()) or 1)
