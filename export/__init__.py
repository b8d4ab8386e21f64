"""From a PyTorch module to a bundle of verified files."""

from .pipeline import ExportError, ExportWarning, export_model

__all__ = ["ExportError", "ExportWarning", "export_model"]
