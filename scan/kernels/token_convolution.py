"""The kernel of the convolution and SiLU before a scan. One task computes a range of tokens."""

from .arguments import Arguments
from .emitter import Value, Variable, count_blocks
from .kernel import Kernel
from .schema import TOKEN_CONVOLUTION
from .vector_math import compute_silu, get_vector_type, multiply_add

TASK_TOKENS = 64
INTERLEAVED_VECTORS = 4


class TokenConvolutionKernel(Kernel):
    signature = TOKEN_CONVOLUTION

    def estimate_cost(self, arguments: Arguments) -> Value:
        return arguments.batch * arguments.length * arguments.width

    def count_tasks(self, arguments: Arguments) -> Value:
        return count_blocks(arguments.batch * arguments.length, TASK_TOKENS)

    def emit_task(self, arguments: Arguments, workspace: Value, task_index: Value) -> None:
        emitter, length, width = arguments.emitter, arguments.length, arguments.width
        x, weight, bias, y = arguments.x, arguments.weight, arguments.bias, arguments.y
        first_row, block_widths = (
            task_index * TASK_TOKENS,
            (INTERLEAVED_VECTORS * self.lane_count, self.lane_count, 1),
        )
        with emitter.loop(
            emitter.minimum(arguments.batch * length, first_row + TASK_TOKENS), start=first_row
        ) as row:
            # Taps outside this range read padding.
            start = arguments.left_padding - row % length
            first_tap, end_tap = (
                emitter.select(start < 0, 0, start),
                emitter.minimum(arguments.taps, start + length),
            )
            first_source = row - arguments.left_padding
            for channel, count in emitter.loop_over_blocks(width, block_widths):
                vector_type = get_vector_type(count)
                total = Variable(emitter, (bias + channel).load(vector_type))
                with emitter.loop(end_tap, start=first_tap) as tap:
                    source = (x + ((first_source + tap) * width + channel)).load(vector_type)
                    total.set(
                        multiply_add(
                            source, (weight + (tap * width + channel)).load(vector_type), total.get()
                        )
                    )
                (y + (row * width + channel)).store(compute_silu(total.get()))
