"""User-facing errors, and the formatting of parameter names in their messages."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Not a ContextVar: worker threads raise errors too, and do not inherit the context.
_use_cli_flags = False


class TumambaError(Exception):
    """An error that the user can fix. The command line prints its message without a traceback."""


class NoMasksError(TumambaError):
    """A directory contains photos but no annotations."""


class MissingExtraError(TumambaError):
    """An optional dependency is not installed."""

    def __init__(self, purpose: str, extra: str) -> None:
        command = format_install_command(extra)
        super().__init__(f"{purpose} needs the {extra} extra. In the checkout, run: {command}")


def format_install_command(*extras: str | None) -> str:
    """Return the pip command that installs the checkout with `extras`, quoted for this platform's shell."""
    if not any(extras):
        return "pip install ."
    quote = '"' if sys.platform == "win32" else "'"  # cmd.exe does not remove single quotes.
    return f"pip install {quote}.[{','.join(filter(None, extras))}]{quote}"


def format_parameter(name: str, value: object = None, *, flag: str | None = None) -> str:
    """Format a parameter for a message: `max_drop=0.5` for a Python caller, --max-drop 0.5 in a command.

    Args:
        name: The Python parameter's name.
        value: Its value, if the message shows one. A command shows True as the bare flag, and a list or
            tuple comma-separated.
        flag: The command-line flag, if it is not `name` with dashes.

    Returns:
        The text to put in the message.
    """
    if not _use_cli_flags:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    flag = flag or f"--{name.replace('_', '-')}"
    if value is None or value is True:
        return flag
    return f"{flag} {','.join(map(str, value)) if isinstance(value, list | tuple) else value}"


@contextmanager
def use_cli_flags() -> Iterator[None]:
    """Make `format_parameter` return command-line flags while a command runs."""
    global _use_cli_flags
    previous, _use_cli_flags = _use_cli_flags, True
    try:
        yield
    finally:
        _use_cli_flags = previous
