"""The error that distinguishes an inaccurate artifact from a failed conversion."""

from ...runtimes.errors import TumambaError


class VerificationError(TumambaError):
    """An artifact was written and run, and its results are outside the tolerance."""
