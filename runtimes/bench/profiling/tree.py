"""Arrange a row's profile as a tree of its most expensive modules, for the terminal and the report."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

MAX_LINE_COUNT = 30
MIN_SHARE = 0.005


@dataclass(frozen=True)
class ProfileLine:
    """A module's time including its submodules, and that time's `share` of the total, in 0..1."""

    module: str
    depth: int
    ms: float
    share: float


def build_profile_tree(profile: dict[str, float]) -> list[ProfileLine]:
    """Sum times up the module hierarchy.

    Args:
        profile: Each module's own time in ms, by its dotted path.

    Returns:
        The most expensive modules, each followed by its submodules, in descending order of time. A container
        whose time is all in one submodule is omitted.
    """
    totals: dict[str, float] = defaultdict(float)
    children: dict[str, set[str]] = defaultdict(set)
    own_times = {module or "(model)": ms for module, ms in profile.items() if ms > 0}
    for module, ms in own_times.items():
        while module:
            totals[module] += ms
            parent = module.rpartition(".")[0]
            children[parent].add(module)
            module = parent
    total_ms = sum(own_times.values())
    candidates = [
        module
        for module, ms in totals.items()
        if ms >= MIN_SHARE * total_ms and (module in own_times or len(children[module]) > 1)
    ]
    selected = set(sorted(candidates, key=lambda module: (-totals[module], module))[:MAX_LINE_COUNT])

    def iterate_lines(parent: str, depth: int) -> Iterator[ProfileLine]:
        for module in sorted(children[parent], key=lambda module: (-totals[module], module)):
            if module in selected:
                yield ProfileLine(module, depth, totals[module], totals[module] / total_ms)
            yield from iterate_lines(module, depth + (module in selected))

    return list(iterate_lines("", 0))
