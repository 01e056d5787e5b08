"""Tokenizes text files."""

from .corpus import prepare_text

__all__ = ["prepare_text"]
