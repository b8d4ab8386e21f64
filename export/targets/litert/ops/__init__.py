"""Handlers that write ATen ops directly as LiteRT builtin ops."""
