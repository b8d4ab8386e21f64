"""What the passes share."""

from collections.abc import Callable
from functools import wraps

from ..graph import Graph, RewriteRule

Pass = Callable[[Graph], None]

BINARY_OPS = {"ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "POW"}
UNARY_OPS = {
    *("ABS", "COS", "ELU", "EXP", "FLOOR", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC", "NEG"),
    *("RELU", "RELU6", "RSQRT", "SIGN", "SIN", "SQRT", "SQUARE", "TANH"),
}
REDUCTION_OPS = {"SUM", "MEAN", "REDUCE_MAX", "REDUCE_MIN"}


def rewrites(*op_types: str) -> Callable[[RewriteRule], Pass]:
    """Return a decorator that turns a rule of `Graph.rewrite_ops` into a pass over the ops of `op_types`."""

    def create_pass(rule: RewriteRule) -> Pass:
        return wraps(rule)(lambda graph: graph.rewrite_ops(rule, *op_types))

    return create_pass
