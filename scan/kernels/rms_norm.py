"""The kernel of the RMS norms around a Mamba layer. One task normalizes a range of rows."""

from .arguments import Arguments
from .emitter import FLOAT, Value, Variable, count_blocks
from .kernel import Kernel
from .schema import RMS_NORM
from .vector_math import broadcast, get_vector_type, multiply_add, sum_lanes

TASK_ROWS = 64
INTERLEAVED_VECTORS = 4


class RmsNormKernel(Kernel):
    signature = RMS_NORM

    def estimate_cost(self, arguments: Arguments) -> Value:
        return arguments.rows * arguments.width // 4

    def count_tasks(self, arguments: Arguments) -> Value:
        return count_blocks(arguments.rows, TASK_ROWS)

    def emit_task(self, arguments: Arguments, workspace: Value, task_index: Value) -> None:
        emitter, width, weight = arguments.emitter, arguments.width, arguments.weight
        first_row, block_widths = (
            task_index * TASK_ROWS,
            (INTERLEAVED_VECTORS * self.lane_count, self.lane_count, 1),
        )
        with emitter.loop(emitter.minimum(arguments.rows, first_row + TASK_ROWS), start=first_row) as row:
            x, y = arguments.x + row * width, arguments.y + row * width
            sums = {
                count: Variable(emitter, emitter.convert(None, get_vector_type(count)))
                for count in block_widths
            }
            for channel, count in emitter.loop_over_blocks(width, block_widths):
                values = (x + channel).load(get_vector_type(count))
                sums[count].set(multiply_add(values, values, sums[count].get()))
            total, *tails = (sum_lanes(x.get()) for x in sums.values())
            variance = sum(tails, total) / emitter.emit("uitofp", width, FLOAT) + arguments.epsilon.load(
                FLOAT
            )
            factor = emitter.convert(1.0, FLOAT) / emitter.call_intrinsic("sqrt", FLOAT, variance)
            for channel, count in emitter.loop_over_blocks(width, block_widths):
                values, weights = ((tensor + channel).load(get_vector_type(count)) for tensor in (x, weight))
                (y + channel).store(values * broadcast(factor, count) * weights)
