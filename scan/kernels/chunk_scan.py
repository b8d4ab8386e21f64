"""The kernel of Mamba-2's scan. One task scans a block of one head's channels, a tile of steps at a time.

All of a head's state decays at one rate, so the state is stored divided by a scalar `scale`, and a step
multiplies only that scalar by its decay. That leaves two multiply-adds for each state value: fewer than the
matrix products over chunks take. The state is rescaled before `scale` can leave float32's range.
"""

import math
from typing import Any

from .arguments import Arguments
from .emitter import DOUBLE, FLOAT, Value, Variable, count_blocks, round_up
from .kernel import Kernel, Operand, Runtime
from .schema import CHUNK_SCAN, MIN_LOG_DECAY
from .tiles import get_tile_copy, prefetch
from .vector_math import (
    LOG2_E,
    MAX_EXPONENT,
    add_exp2_correction,
    broadcast,
    compute_maximum,
    compute_silu,
    compute_softplus,
    get_vector_type,
    multiply_add,
    reduce_exponent,
)

BLOCK_WIDTH = 64
# The inputs and outputs of these steps and channels fill the registers of AVX2, and of NEON.
REGISTER_STEPS, REGISTER_WIDTH = 3, 16
TILE_STEPS = 48
UNROLLED_STATES = 2
# From INITIAL_SCALE, the other REGISTER_STEPS - 1 steps at MIN_LOG_DECAY reach 2^-47.
MIN_SCALE, INITIAL_SCALE, MAX_SCALE = 2.0**-40, 2.0**40, 2.0**44


class ChunkScanKernel(Kernel):
    signature = CHUNK_SCAN

    def bind_inputs(self, runtime: Runtime, arguments: Arguments, inputs: dict[str, Operand]) -> None:
        super().bind_inputs(runtime, arguments, inputs)
        runtime.require(
            (arguments.heads % arguments.groups).equals(0), "B must have groups that divide heads"
        )

    def estimate_cost(self, arguments: Arguments) -> Value:
        return arguments.batch * arguments.length * arguments.heads * arguments.width * arguments.state // 5

    def count_tasks(self, arguments: Arguments) -> Value:
        return arguments.batch * arguments.heads * count_blocks(arguments.width, BLOCK_WIDTH)

    def get_buffer_sizes(self, arguments: Arguments) -> dict[str, Value]:
        sizes = {"D": BLOCK_WIDTH} | dict.fromkeys("xzy", REGISTER_STEPS * BLOCK_WIDTH)
        sizes |= dict.fromkeys(("dt", "log_decay", "power", "correction"), TILE_STEPS)
        constant_sizes = {name: arguments.emitter.convert(size) for name, size in sizes.items()}
        return {"state": arguments.state * BLOCK_WIDTH} | constant_sizes

    def emit_task(self, arguments: Arguments, workspace: Value, task_index: Value) -> None:
        _HeadScan(arguments, self.locate_buffers(arguments, workspace), task_index, self.lane_count).emit()


class _HeadScan:
    def __init__(
        self, arguments: Arguments, buffers: dict[str, Value], task_index: Value, lane_count: int
    ) -> None:
        self.arguments, self.buffers, self.lane_count = arguments, buffers, lane_count
        self.emitter = emitter = arguments.emitter
        self.load, self.store = (
            get_tile_copy(emitter.module, lane_count, BLOCK_WIDTH, store) for store in (False, True)
        )
        block_count = count_blocks(arguments.width, BLOCK_WIDTH)
        self.row, self.first_channel = task_index // block_count, task_index % block_count * BLOCK_WIDTH
        self.head, self.first_token = (
            self.row % arguments.heads,
            self.row // arguments.heads * arguments.length,
        )
        self.channel_count = emitter.minimum(arguments.width - self.first_channel, BLOCK_WIDTH)
        self.padded_width = round_up(self.channel_count, REGISTER_WIDTH)
        self.stride, self.state_size = arguments.heads * arguments.width, arguments.state
        self.vector_type = get_vector_type(REGISTER_WIDTH)
        # In float32, a product of equal decays near 1 would round in one direction at every step.
        self.scale = Variable(emitter, emitter.convert(1.0, DOUBLE))

    def emit(self) -> None:
        emitter, arguments = self.emitter, self.arguments
        with emitter.if_then(arguments.D.is_set()):
            skip_weights = arguments.D + (self.head * arguments.width + self.first_channel)
            emitter.call(
                self.load, self.buffers["D"], 0, skip_weights, 0, 0, None, 0, 1, self.channel_count, 0
            )
        with emitter.if_then(arguments.initial_states.is_set()):
            self._copy_state(self.load, arguments.initial_states)
        with emitter.loop(arguments.length, TILE_STEPS) as self.first_step:
            self.step_count = emitter.minimum(arguments.length - self.first_step, TILE_STEPS)
            self._compute_decays()
            with emitter.loop(self.step_count, REGISTER_STEPS) as step:
                self._run_steps(step)
        with emitter.if_then(arguments.final_states.is_set()):
            self._multiply_state(emitter.emit("fptrunc", self.scale.get(), FLOAT))
            self._copy_state(self.store, arguments.final_states)

    def _compute_decays(self) -> None:
        """Fill the tile's dt, and its decays as power (1 + correction). Steps past the end change nothing."""
        emitter, arguments, buffers = self.emitter, self.arguments, self.buffers
        zero, vector_type = emitter.convert(0.0, FLOAT), get_vector_type(self.lane_count)
        first_index = (self.first_token + self.first_step) * arguments.heads + self.head
        for name in ("dt", "log_decay"):
            tensor, stride = getattr(arguments, name), arguments.heads
            with emitter.if_then(tensor.is_set()), emitter.loop(self.step_count) as step:
                (buffers[name] + step).store((tensor + (first_index + step * stride)).load(FLOAT))
        rate = Variable(emitter, zero)
        with emitter.if_then(arguments.A.is_set()):
            rate.set((arguments.A + self.head).load(FLOAT))
        with emitter.loop(self.step_count, self.lane_count) as step:
            dt, log_decay = ((buffers[name] + step).load(vector_type) for name in ("dt", "log_decay"))
            dt = emitter.select(arguments.dt_softplus.is_set(), compute_softplus(dt), dt)
            log_decay = multiply_add(dt, broadcast(rate.get(), self.lane_count), log_decay)
            power, fraction = reduce_exponent(compute_maximum(log_decay, MIN_LOG_DECAY), LOG2_E)
            # Where a decay overflows, the result is not finite, as in PyTorch.
            overflows = log_decay >= MAX_EXPONENT / LOG2_E
            power = emitter.select(overflows, emitter.convert(math.nan, vector_type), power)
            one, zeros = emitter.convert(1.0, vector_type), emitter.convert(0.0, vector_type)
            values = {"dt": dt, "power": power, "correction": add_exp2_correction(one, fraction, zeros)}
            for name, value in values.items():
                (buffers[name] + step).store(value)
        with emitter.loop(round_up(self.step_count, REGISTER_STEPS), start=self.step_count) as step:
            for name, value in (("dt", 0.0), ("power", 1.0), ("correction", 0.0)):
                (buffers[name] + step).store(emitter.convert(value, FLOAT))

    def _run_steps(self, step: Value) -> None:
        """Run REGISTER_STEPS steps from `step` of the tile, and write their rows of y."""
        emitter, arguments = self.emitter, self.arguments
        first_step = self.first_step + step
        step_count = emitter.minimum(self.step_count - step, REGISTER_STEPS)

        # Whole registers are read and written in place. Ragged ones go through the buffers.
        is_ragged = (step_count < REGISTER_STEPS) | (self.channel_count < self.padded_width)
        stride = emitter.select(is_ragged, BLOCK_WIDTH, self.stride)
        tensors = {name: self._locate(getattr(arguments, name)) + first_step * self.stride for name in "xzy"}
        starts = {name: emitter.select(is_ragged, self.buffers[name], x) for name, x in tensors.items()}

        def copy_rows(copy: Any, name: str) -> None:
            with emitter.if_then(is_ragged & getattr(arguments, name).is_set()):
                tile = None, 0, step_count, self.channel_count
                emitter.call(copy, self.buffers[name], BLOCK_WIDTH, tensors[name], self.stride, 0, *tile, 0)

        copy_rows(self.load, "x")
        copy_rows(self.load, "z")
        scales = self._advance_scale(step)
        gains = [(self.buffers["dt"] + (step + i)).load(FLOAT) / scale for i, scale in enumerate(scales)]
        tokens = [
            self.first_token + emitter.minimum(first_step + index, arguments.length - 1)
            for index in range(REGISTER_STEPS)
        ]
        group = self.head // (arguments.heads // arguments.groups)
        offsets = [(token * arguments.groups + group) * self.state_size for token in tokens]
        projections = [(arguments.B + offset, arguments.C + offset) for offset in offsets]
        with emitter.loop(self.padded_width, REGISTER_WIDTH) as channel:
            # Strides of whole rows defeat the hardware's prefetcher.
            for index in range(2 * REGISTER_STEPS, 3 * REGISTER_STEPS):
                for tensor in tensors.values():
                    prefetch(tensor + (self.stride * index + channel), REGISTER_WIDTH)
            x, z, y = (
                [starts[name] + (stride * i + channel) for i in range(REGISTER_STEPS)] for name in "xzy"
            )
            outputs = self._update_channels(channel, x, scales, gains, projections)
            with emitter.if_else(arguments.z.is_set()) as (if_gated, otherwise):
                with if_gated:
                    for address, gate, output in zip(y, z, outputs, strict=True):
                        address.store(output * compute_silu(gate.load(self.vector_type)))
                with otherwise:
                    for address, output in zip(y, outputs, strict=True):
                        address.store(output)
        copy_rows(self.store, "y")

    def _advance_scale(self, step: Value) -> list[Value]:
        """Return the scale after each of REGISTER_STEPS steps, for which it may first rescale the state."""
        emitter = self.emitter

        def apply_decay(scale: Value, index: int) -> Value:
            power, correction = (
                emitter.emit("fpext", (self.buffers[name] + (step + index)).load(FLOAT), DOUBLE)
                for name in ("power", "correction")
            )
            return scale * (power * correction + power)

        def list_scales(first: Value) -> list[Value]:
            scales = [first]
            for index in range(1, REGISTER_STEPS):
                scales.append(apply_decay(scales[-1], index))
            return scales

        first = Variable(emitter, apply_decay(self.scale.get(), 0))
        last = list_scales(first.get())[-1]
        with emitter.if_then((last < MIN_SCALE) | (last >= MAX_SCALE)):
            # Their product could underflow.
            self._multiply_state(
                emitter.emit("fptrunc", first.get(), FLOAT), emitter.convert(1 / INITIAL_SCALE, FLOAT)
            )
            first.set(emitter.convert(INITIAL_SCALE, DOUBLE))
        scales = list_scales(first.get())
        self.scale.set(scales[-1])
        return [emitter.emit("fptrunc", scale, FLOAT) for scale in scales]

    def _update_channels(
        self,
        channel: Value,
        rows: list[Value],
        scales: list[Value],
        gains: list[Value],
        projections: list[tuple[Value, Value]],
    ) -> list[Value]:
        """Advance the state of REGISTER_WIDTH channels, whose x is at `rows`, and return each step's y."""
        emitter, vector_type = self.emitter, self.vector_type
        drives = [
            row.load(vector_type) * broadcast(gain, REGISTER_WIDTH)
            for row, gain in zip(rows, gains, strict=True)
        ]
        sums = [Variable(emitter, emitter.convert(None, vector_type)) for _ in rows]
        for first_index, count in emitter.loop_over_blocks(self.state_size, (UNROLLED_STATES, 1)):
            for index in (first_index + offset for offset in range(count)):
                address = self.buffers["state"] + (index * BLOCK_WIDTH + channel)
                state = address.load(vector_type)
                for drive, total, (B, C) in zip(drives, sums, projections, strict=True):
                    state = multiply_add(broadcast((B + index).load(FLOAT), REGISTER_WIDTH), drive, state)
                    total.set(
                        multiply_add(broadcast((C + index).load(FLOAT), REGISTER_WIDTH), state, total.get())
                    )
                address.store(state)
        skip_weights = (self.buffers["D"] + channel).load(vector_type)
        return [
            multiply_add(row.load(vector_type), skip_weights, total.get() * broadcast(scale, REGISTER_WIDTH))
            for row, total, scale in zip(rows, sums, scales, strict=True)
        ]

    def _multiply_state(self, *factors: Value) -> None:
        emitter = self.emitter
        vectors = [broadcast(factor, REGISTER_WIDTH) for factor in factors]
        with (
            emitter.loop(self.padded_width, REGISTER_WIDTH) as channel,
            emitter.loop(self.state_size) as index,
        ):
            address = self.buffers["state"] + (index * BLOCK_WIDTH + channel)
            address.store(math.prod(vectors, start=address.load(self.vector_type)))  # pyright: ignore

    def _copy_state(self, copy: Any, tensor: Value) -> None:
        """The buffer is (state, channels), which is the tensor's transpose."""
        start = tensor + (self.row * self.arguments.width + self.first_channel) * self.state_size
        tile = None, 0, self.state_size, self.channel_count
        self.emitter.call(copy, self.buffers["state"], BLOCK_WIDTH, start, self.state_size, 1, *tile, 0)

    def _locate(self, tensor: Value) -> Value:
        """The address of the block's first channel at step 0."""
        offset = self.first_token * self.stride + self.head * self.arguments.width + self.first_channel
        return tensor + offset
