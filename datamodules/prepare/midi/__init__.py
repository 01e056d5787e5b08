"""Tokenizes MIDI files and chorales."""

from .pieces import prepare_midi

__all__ = ["prepare_midi"]
