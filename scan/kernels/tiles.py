"""Copy a tile of (steps, channels) between a tensor and a buffer in cache.

The layouts, scan orders and ragged edges all end here: the arithmetic sees whole vectors in step order.
"""

from typing import Any

from llvmlite import ir

from .emitter import FLOAT, INT32, INT64, POINTER, VOID, Emitter, Value, Variable
from .vector_math import broadcast, get_vector_type, transpose

CACHE_LINE_BYTES = 64


def get_tile_copy(module: Any, lane_count: int, block_width: int, store: bool) -> Any:
    """Return `copy(buffer, buffer_stride, tensor, stride, channels_first, order, first_step, step_count,
    channel_count, accumulate)`.

    `stride` separates the tensor's channels if `channels_first`, and otherwise its tokens. `order` maps
    steps to tokens, or is null. `accumulate` makes a store add to the tensor.
    """
    parameters = [POINTER, INT64, POINTER, INT64, INT64, POINTER, INT64, INT64, INT64, INT64]
    name = f"{'store' if store else 'load'}_tile_{block_width}"
    if name in module.globals:
        return module.globals[name]
    emitter = Emitter(module, name, VOID, parameters)
    emitter.function.attributes.add("noinline")
    buffer, buffer_stride, tensor, stride, channels_first, order, *counts, accumulate = emitter.parameters
    first_step, step_count, channel_count = counts
    vector_type = get_vector_type(lane_count)

    def write(address: Value, value: Value) -> None:
        with emitter.if_else(accumulate.is_set()) as (if_accumulating, otherwise):
            with if_accumulating:
                address.store(address.load(value.type) + value)
            with otherwise:
                address.store(value)

    def copy(in_buffer: Value, in_tensor: Value, value_type: Any) -> None:
        if store:
            write(in_tensor, in_buffer.load(value_type))
        else:
            in_buffer.store(in_tensor.load(value_type))

    def get_token_address(step: Value) -> Value:
        return tensor + get_token_index(order, first_step + step) * stride

    def copy_rows() -> None:
        vector_end = channel_count - channel_count % lane_count
        with emitter.if_then(channel_count.equals(block_width)):
            with emitter.loop(step_count) as step:
                copy(buffer + step * buffer_stride, get_token_address(step), get_vector_type(block_width))
            emitter.return_()
        with emitter.loop(step_count) as step:
            row, token = buffer + step * buffer_stride, get_token_address(step)
            with emitter.loop(vector_end, lane_count) as channel:
                copy(row + channel, token + channel, vector_type)
            if store:
                with emitter.loop(channel_count, start=vector_end) as channel:
                    copy(row + channel, token + channel, FLOAT)
            else:
                with emitter.if_then(vector_end < channel_count):
                    tail = _load_partial_vector(token + vector_end, channel_count - vector_end, lane_count)
                    (row + vector_end).store(tail)

    def copy_columns() -> None:
        def get_addresses(step: Value, channel: Value) -> tuple[Value, Value]:
            return buffer + (step * buffer_stride + channel), tensor + (channel * stride + first_step + step)

        step_end, channel_end = (count - count % lane_count for count in (step_count, channel_count))
        with emitter.loop(channel_end, lane_count) as channel, emitter.loop(step_end, lane_count) as step:
            in_buffer, in_tensor = get_addresses(step, channel)
            rows = [in_buffer + buffer_stride * lane for lane in range(lane_count)]
            columns = [in_tensor + stride * lane for lane in range(lane_count)]
            sources, destinations = (rows, columns) if store else (columns, rows)
            vectors = transpose([source.load(vector_type) for source in sources])
            for destination, vector in zip(destinations, vectors, strict=True):
                (write if store else Value.store)(destination, vector)
        with emitter.loop(channel_count) as channel:
            start = emitter.select(channel < channel_end, step_end, 0)
            with emitter.loop(step_count, start=start) as step:
                copy(*get_addresses(step, channel), FLOAT)

    with emitter.if_else(channels_first.is_set()) as (if_channels_first, if_channels_last):
        with if_channels_first:
            copy_columns()
        with if_channels_last:
            copy_rows()
    emitter.return_()
    return emitter.function


def get_token_index(order: Value, step: Value) -> Value:
    emitter = order.emitter
    token = Variable(emitter, step)
    with emitter.if_then(order.is_set()):
        token.set(emitter.emit("sext", (order + step).load(INT32), INT64))
    return token.get()


def prefetch(address: Value, float_count: int) -> None:
    """Start loading these floats into the L2 cache. An invalid address is ignored."""
    for offset in range(0, float_count, CACHE_LINE_BYTES // 4):
        read, locality, data = (address.emitter.convert(code, INT32) for code in (0, 2, 1))
        address.emitter.call_intrinsic("prefetch", VOID, address + offset, read, locality, data)


def _load_partial_vector(address: Value, count: Value, lane_count: int) -> Value:
    """The first `count` lanes from memory, and zeros. No other byte is read."""
    emitter = address.emitter
    lanes = emitter.convert(ir.Constant(ir.VectorType(INT32, lane_count), list(range(lane_count))))
    mask = lanes < broadcast(emitter.emit("trunc", count, INT32), lane_count)
    zeros = emitter.convert(None, get_vector_type(lane_count))
    return emitter.call_intrinsic("masked.load", zeros.type, address, mask, zeros)
