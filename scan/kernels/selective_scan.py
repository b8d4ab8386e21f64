"""The kernel of Mamba-1's scan.

One task scans one block of channels from the first step to the last, a tile of steps at a time. Its state and
tiles stay in cache, so each operand is read once and memory does not grow with the length.
"""

import math
from dataclasses import replace
from typing import Any

from .arguments import Arguments
from .emitter import FLOAT, INT32, INT64, POINTER, VOID, Emitter, Value, Variable, count_blocks, round_up
from .kernel import Kernel, Operand, Runtime
from .schema import SELECTIVE_SCAN
from .tiles import get_tile_copy, get_token_index, prefetch
from .vector_math import (
    LOG2_E,
    MAX_EXPONENT,
    MIN_EXPONENT,
    add_exp2_correction,
    broadcast,
    compute_magnitude,
    compute_maximum,
    compute_silu,
    compute_softplus,
    get_vector_type,
    is_any_set,
    multiply_add,
    reduce_exponent,
)

BLOCK_VECTORS = 4
# exp2 is a long dependency chain, so vectors go through it side by side: as many as AVX2's registers hold.
INTERLEAVED_VECTORS = 2
TILE_STEPS = 128
PROJECTED_STEPS = 2
SEQUENCES = ("u", "delta", "B", "C", "z")


class SelectiveScanKernel(Kernel):
    signature = SELECTIVE_SCAN

    def bind_inputs(self, runtime: Runtime, arguments: Arguments, inputs: dict[str, Operand]) -> None:
        emitter, channels_first = arguments.emitter, arguments.channels_first.is_set()

        def move_length_to_axis_one(sequence: Operand) -> Operand:
            pairs = zip((0, 3, 1, 2), sizes := sequence.sizes, strict=True)
            return replace(sequence, sizes=[emitter.select(channels_first, sizes[i], x) for i, x in pairs])

        super().bind_inputs(
            runtime, arguments, inputs | {x: move_length_to_axis_one(inputs[x]) for x in SEQUENCES}
        )
        for name, groups in (("u", arguments.u_groups), ("z", arguments.z_groups)):
            runtime.require(
                (groups < 2) | groups.equals(arguments.groups), f"{name} must have 1 group, or as many as A"
            )
        runtime.require(
            inputs["delta_weight"].is_given | arguments.rank.equals(arguments.width),
            "delta must have as many channels as A, since delta_weight is absent",
        )
        with emitter.if_then(inputs["order"].is_given):
            runtime.require(~channels_first, "order cannot be combined with channels_first")
            in_range = Variable(emitter, emitter.convert(1))
            with emitter.loop(arguments.groups * arguments.length) as index:
                token = emitter.emit("zext", (arguments.order + index).load(INT32), INT64)
                in_range.set(emitter.select(token < arguments.length, in_range.get(), 0))
            runtime.require(in_range.get().is_set(), "order must hold token indices from 0 to length - 1")

    def get_output_shapes(self, arguments: Arguments) -> dict[str, tuple[Value, list[Value]]]:
        emitter, channels_first = arguments.emitter, arguments.channels_first.is_set()
        batch, length, width, groups = (
            arguments.batch,
            arguments.length,
            arguments.width,
            _count_output_groups(arguments),
        )
        pairs = zip((batch, groups * width, length, 0), (batch, length, groups, width), strict=True)
        y = emitter.select(channels_first, 3, 4), [emitter.select(channels_first, *pair) for pair in pairs]
        return super().get_output_shapes(arguments) | {"y": y}

    def estimate_cost(self, arguments: Arguments) -> Value:
        return arguments.batch * arguments.length * arguments.groups * arguments.width * arguments.state

    def count_tasks(self, arguments: Arguments) -> Value:
        block_count = count_blocks(arguments.width, BLOCK_VECTORS * self.lane_count)
        return arguments.batch * _count_output_groups(arguments) * block_count

    def get_buffer_sizes(self, arguments: Arguments) -> dict[str, Value]:
        emitter, lane_count, block_width = arguments.emitter, self.lane_count, BLOCK_VECTORS * self.lane_count
        rank = emitter.select(arguments.delta_weight.is_set(), arguments.rank, 0)
        # The extra rows keep one tile's loads from aliasing another's stores modulo 4 KB.
        sizes = {name: emitter.convert((TILE_STEPS + 5) * block_width) for name in ("delta", "u")}
        sizes |= dict.fromkeys(
            ("delta_bias", "D", "A_min", "A_max", "delta_limit"), emitter.convert(block_width)
        )
        sizes |= dict.fromkeys(("A", "state"), arguments.state * block_width)
        sizes |= dict.fromkeys(("B", "C"), round_up(arguments.state, lane_count) * TILE_STEPS)
        return sizes | {
            "delta_weight": rank * block_width,
            "low_rank": round_up(rank, lane_count) * TILE_STEPS,
        }

    def emit_task(self, arguments: Arguments, workspace: Value, task_index: Value) -> None:
        emitter, block_width = arguments.emitter, BLOCK_VECTORS * self.lane_count
        block_count, output_groups = (
            count_blocks(arguments.width, block_width),
            _count_output_groups(arguments),
        )
        row, first_channel = task_index // block_count, task_index % block_count * block_width
        channel_count = emitter.minimum(arguments.width - first_channel, block_width)
        first_group, batch_index = row % output_groups, row // output_groups
        with emitter.loop(first_group + arguments.groups // output_groups, start=first_group) as group:
            for index in range(BLOCK_VECTORS):
                scan = _BlockScan(self, emitter.module, index + 1).define()
                with emitter.if_then(((channel_count - 1) // self.lane_count).equals(index)):
                    emitter.call(
                        scan, arguments.address, workspace, batch_index, group, first_channel, channel_count
                    )


def _count_output_groups(arguments: Arguments) -> Value:
    return arguments.emitter.select(arguments.sum_groups.is_set(), 1, arguments.groups)


class _BlockScan:
    """Emits the scan of one group's block of channels, which fill `vector_count` vectors."""

    def __init__(self, kernel: SelectiveScanKernel, module: Any, vector_count: int) -> None:
        self.emitter = Emitter(module, f"scan_block_{vector_count}", VOID, [POINTER] * 2 + [INT64] * 4)
        self.emitter.function.attributes.add("noinline")
        address, workspace, self.batch_index, self.group, *channels = self.emitter.parameters
        self.first_channel, self.channel_count = channels
        self.arguments = arguments = Arguments(SELECTIVE_SCAN, address)
        self.lane_count = lane_count = kernel.lane_count
        self.load, self.store = (
            get_tile_copy(module, lane_count, BLOCK_VECTORS * lane_count, store) for store in (False, True)
        )
        self.width = vector_count * lane_count
        self.vector_type = get_vector_type(self.width)
        self.state_stride = round_up(arguments.state, lane_count)
        self.last_state_index = arguments.state - 1
        self.rank_stride = round_up(arguments.rank, lane_count)
        self.length, self.is_channels_first = arguments.length, arguments.channels_first.is_set()
        order = arguments.order
        self.order = self.emitter.select(order.is_set(), order + self.group * self.length, order)
        # A projected delta is narrow, and is shared by all blocks.
        delta_start = self.emitter.select(arguments.delta_weight.is_set(), 0, self.first_channel)
        self.streamed_operands = [
            self._locate(arguments.u, arguments.u_groups, arguments.width, self.first_channel),
            self._locate(arguments.y, _count_output_groups(arguments), arguments.width, self.first_channel),
            self._locate(arguments.delta, arguments.groups, arguments.rank, delta_start),
        ]
        self.buffers = kernel.locate_buffers(arguments, workspace)

    def define(self) -> Any:
        emitter, arguments = self.emitter, self.arguments
        self._load_weights()
        with emitter.loop(arguments.length, TILE_STEPS) as self.first_step:
            self.step_count = emitter.minimum(arguments.length - self.first_step, TILE_STEPS)
            self._compute_step_sizes()
            self._run_recurrence()
            with emitter.if_then(arguments.z.is_set()):
                self._apply_gate()
            accumulate = emitter.select(self.group.is_set(), arguments.sum_groups, 0)
            self._copy_block(self.store, "u", arguments.y, _count_output_groups(arguments), accumulate)
        with emitter.if_then(arguments.last_state.is_set()):
            row = self.batch_index * arguments.groups + self.group
            self._copy_matrix(self.store, "state", arguments.last_state, row, arguments.state)
        emitter.return_()
        return emitter.function

    def _load_weights(self) -> None:
        emitter, arguments, one = self.emitter, self.arguments, self.emitter.convert(1)
        row_counts = {"A": arguments.state, "delta_weight": arguments.rank, "delta_bias": one, "D": one}
        for name, row_count in row_counts.items():
            with emitter.if_then(getattr(arguments, name).is_set()):
                self._copy_matrix(self.load, name, getattr(arguments, name), self.group, row_count)
        zeros = emitter.convert(None, self.vector_type)
        lowest, highest = Variable(emitter, zeros), Variable(emitter, zeros)
        with emitter.loop(arguments.state) as index:
            rates = self._read("A", index) * LOG2_E
            self._write("A", index, rates)
            self._write("state", index, zeros)
            lowest.set(emitter.minimum(lowest.get(), rates))
            highest.set(compute_maximum(highest.get(), rates))
        self._write("A_min", 0, lowest.get())
        self._write("A_max", 0, highest.get())
        largest = compute_maximum(highest.get(), compute_magnitude(lowest.get()))
        self._write("delta_limit", 0, emitter.convert(-MIN_EXPONENT, self.vector_type) / largest)

    def _compute_step_sizes(self) -> None:
        """delta = softplus(delta @ delta_weight + delta_bias), less the parts that are absent."""
        emitter, arguments = self.emitter, self.arguments
        with emitter.if_else(arguments.delta_weight.is_set()) as (if_projected, otherwise):
            with if_projected:
                self._project_step_sizes()
            with otherwise:
                self._copy_block(self.load, "delta", arguments.delta, arguments.groups)
                with emitter.if_then(arguments.delta_bias.is_set()), emitter.loop(self.step_count) as step:
                    self._write("delta", step, self._read("delta", step) + self._read("delta_bias"))
        with emitter.if_then(arguments.delta_softplus.is_set()), emitter.loop(self.step_count) as step:
            self._write("delta", step, compute_softplus(self._read("delta", step)))

    def _project_step_sizes(self) -> None:
        emitter, arguments = self.emitter, self.arguments
        self._load_shared("low_rank", self.rank_stride, arguments.delta, arguments.rank)
        with emitter.loop(self.step_count, PROJECTED_STEPS) as step:
            sums = [Variable(emitter, self._read("delta_bias")) for _ in range(PROJECTED_STEPS)]
            with emitter.loop(arguments.rank) as index:
                weights = self._read("delta_weight", index)
                for offset, total in enumerate(sums):
                    factor = self._read_scalar(
                        "low_rank", (step + offset) * self.rank_stride + index, self.width
                    )
                    total.set(multiply_add(factor, weights, total.get()))
            for offset, total in enumerate(sums):
                self._write("delta", step + offset, total.get())

    def _run_recurrence(self) -> None:
        """h = exp(delta A) h + B delta u, and y = C h + D u, which overwrites u in its buffer."""
        emitter, arguments = self.emitter, self.arguments
        self._copy_block(self.load, "u", arguments.u, arguments.u_groups)
        for name in ("B", "C"):
            self._load_shared(name, self.state_stride, getattr(arguments, name), arguments.state)
        with emitter.loop(self.step_count) as step:
            self._prefetch_next_tile(step)
            interleaved_width = INTERLEAVED_VECTORS * self.lane_count
            for offset in range(0, self.width, interleaved_width):
                self._advance_state(step, offset, min(interleaved_width, self.width - offset))

    def _advance_state(self, step: Value, offset: int, width: int) -> None:
        """One step of `width` channels, from `offset` in the block."""
        emitter, vector_type = self.emitter, get_vector_type(width)

        def locate(buffer: str, row: Any = 0) -> Value:
            return self.buffers[buffer] + (row * self.width + offset)

        def read(buffer: str, row: Any = 0) -> Value:
            return locate(buffer, row).load(vector_type)

        def update_state(index: Value, scale: Value, fraction: Value, drive: Value) -> None:
            B, C = (self._read_scalar(name, step * self.state_stride + index, width) for name in "BC")
            scaled = scale * read("state", index)
            state = add_exp2_correction(scaled, fraction, multiply_add(B, drive, scaled))
            locate("state", index).store(state)
            y.set(multiply_add(C, state, y.get()))

        def update_states(drive: Value, clamp: bool) -> None:
            # Each iteration starts the next one's exponent, which halves the dependency chain.
            parts = [Variable(emitter, x) for x in reduce_exponent(delta, read("A"), clamp)]
            with emitter.loop(self.last_state_index) as index:
                scale, fraction = (part.get() for part in parts)
                for part, x in zip(parts, reduce_exponent(delta, read("A", index + 1), clamp), strict=True):
                    part.set(x)
                update_state(index, scale, fraction, drive)
            update_state(self.last_state_index, parts[0].get(), parts[1].get(), drive)

        delta, u = read("delta", step), read("u", step)
        y = Variable(emitter, u * read("D"))
        # A clamp costs an eighth of the loop, and few steps are large enough to need it.
        with emitter.if_else(is_any_set(read("delta_limit") < compute_magnitude(delta))) as (
            if_large,
            otherwise,
        ):
            with if_large:
                # Where a decay overflows, the result is not finite, as in PyTorch.
                overflows = compute_maximum(delta * read("A_min"), delta * read("A_max")) >= MAX_EXPONENT
                update_states(
                    emitter.select(overflows, emitter.convert(math.nan, vector_type), delta * u), True
                )
            with otherwise:
                update_states(delta * u, False)
        locate("u", step).store(y.get())

    def _prefetch_next_tile(self, step: Value) -> None:
        """One step's share of it. Strides of whole rows defeat the hardware's prefetcher."""
        emitter, block_width = self.emitter, BLOCK_VECTORS * self.lane_count
        next_step, element = self.first_step + TILE_STEPS, step * block_width
        token = get_token_index(self.order, emitter.minimum(next_step + step, self.length - 1))
        row = emitter.select(self.is_channels_first, element // TILE_STEPS, token)
        column = emitter.select(self.is_channels_first, next_step + element % TILE_STEPS, 0)
        for start, stride in self.streamed_operands:
            prefetch(start + (row * stride + column), block_width)

    def _apply_gate(self) -> None:
        self._copy_block(self.load, "delta", self.arguments.z, self.arguments.z_groups)
        with self.emitter.loop(self.step_count) as step:
            self._write("u", step, self._read("u", step) * compute_silu(self._read("delta", step)))

    def _read(self, buffer: str, row: Any = 0) -> Value:
        return (self.buffers[buffer] + row * self.width).load(self.vector_type)

    def _write(self, buffer: str, row: Any, vector: Value) -> None:
        (self.buffers[buffer] + row * self.width).store(vector)

    def _read_scalar(self, buffer: str, offset: Value, width: int) -> Value:
        return broadcast((self.buffers[buffer] + offset).load(FLOAT), width)

    def _copy_matrix(self, copy: Any, buffer: str, tensor: Value, index: Value, row_count: Value) -> None:
        """The block's columns of `tensor[index]`, a matrix of (row_count, w)."""
        width = self.arguments.width
        start = tensor + (index * row_count * width + self.first_channel)
        tile = 0, row_count, self.channel_count
        self.emitter.call(copy, self.buffers[buffer], self.width, start, width, 0, None, *tile, 0)

    def _copy_block(self, copy: Any, buffer: str, tensor: Value, groups: Value, accumulate: Any = 0) -> None:
        """The tile of the block's own channels."""
        source = self._locate(tensor, groups, self.arguments.width, self.first_channel)
        tile = *self._get_steps(), self.channel_count
        self.emitter.call(copy, self.buffers[buffer], self.width, *source, *tile, accumulate)

    def _load_shared(self, buffer: str, buffer_stride: Value, tensor: Value, width: Value) -> None:
        """The tile of an operand that all of a group's channels share."""
        source = self._locate(tensor, self.arguments.groups, width, 0)
        self.emitter.call(
            self.load, self.buffers[buffer], buffer_stride, *source, *self._get_steps(), width, 0
        )

    def _get_steps(self) -> tuple[Value, ...]:
        return self.arguments.channels_first, self.order, self.first_step, self.step_count

    def _locate(self, tensor: Value, groups: Value, width: Value, first_channel: Any) -> tuple[Value, Value]:
        """The address of the group's `first_channel` at token 0, and the stride that a tile copy takes."""
        emitter, channels = self.emitter, groups * width
        channel = emitter.select(groups.equals(1), 0, self.group) * width + first_channel
        channel_offset = channel * emitter.select(self.is_channels_first, self.length, 1)
        start = tensor + (self.batch_index * self.length * channels + channel_offset)
        return start, emitter.select(self.is_channels_first, self.length, channels)
