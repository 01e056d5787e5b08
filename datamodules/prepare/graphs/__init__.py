"""Turns source code, or text with triples, into chain graphs."""

from .dataset import prepare_graphs

__all__ = ["prepare_graphs"]
