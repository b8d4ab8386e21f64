"""Escaping of users' text, so that a spreadsheet does not evaluate it as a formula."""

import re
from pathlib import Path

_FORMULA_PREFIXES = tuple("=+-@\t\r")


def escape_path(path: Path) -> str:
    """Return an equivalent path that does not start like a formula."""
    return f"./{path}" if str(path).lstrip(" ").startswith(_FORMULA_PREFIXES) else str(path)


def escape_text(text: str) -> str:
    """Return `text`, with a leading apostrophe if it starts like a formula and is not a number."""
    is_formula = text.lstrip(" ").startswith(_FORMULA_PREFIXES) and not re.fullmatch(r"[-+]\d*\.?\d+", text)
    return f"'{text}" if is_formula else text
