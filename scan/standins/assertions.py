"""Recognize statements that only check for CUDA, from the syntax tree of the caller's file."""

import ast
import functools
import linecache
from collections.abc import Iterator
from types import FrameType

CUDA_QUERIES = ("is_cuda", "is_available")
ASSERTION_FUNCTIONS = ("_assert", "_check")


def get_asserted_value(frame: FrameType) -> bool | None:
    """Return the value that the CUDA query being evaluated in `frame` must have to avoid an exception.

    Args:
        frame: The frame that reads `x.is_cuda` or calls `torch.cuda.is_available()`.

    Returns:
        None if the query is not part of an assertion, or of an `if` with a branch that raises.
    """
    source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
    return _find_asserted_values(source).get(frame.f_lineno)


@functools.lru_cache(maxsize=64)
def _find_asserted_values(source: str) -> dict[int, bool]:
    """Map each line of each checked CUDA query in `source` to the value that passes its check."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The file changed after it was imported.
        return {}
    return {
        line: value
        for condition, expected in _find_conditions(tree)
        for query, value in _find_queries(condition, expected)
        for line in range(query.lineno, (query.end_lineno or query.lineno) + 1)
    }


def _find_conditions(tree: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each condition that guards an exception, with the value that avoids the exception."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Assert):
            yield node.test, True
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ASSERTION_FUNCTIONS:
            yield from ((argument, True) for argument in node.args[:1])
        elif isinstance(node, ast.If):
            for branch, safe_value in ((node.body, False), (node.orelse, True)):
                if any(isinstance(statement, ast.Raise) for statement in branch):
                    yield node.test, safe_value


def _find_queries(node: ast.AST, expected: bool) -> Iterator[tuple[ast.expr, bool]]:
    if isinstance(node, ast.Attribute) and node.attr in CUDA_QUERIES:
        yield node, expected
    if isinstance(node, ast.Name) and node.id in CUDA_QUERIES:
        yield node, expected
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    if isinstance(node, ast.Compare) and isinstance(operand := node.comparators[0], ast.Constant):
        is_negation = isinstance(node.ops[0], ast.Eq | ast.Is) != bool(operand.value)
    for child in ast.iter_child_nodes(node):
        yield from _find_queries(child, expected != is_negation)
