"""Turns raw files into the folders that the DataModules read."""

from .chats import prepare_chats
from .graphs import prepare_graphs
from .market import prepare_market
from .midi import prepare_midi
from .text import prepare_text

__all__ = ["prepare_chats", "prepare_graphs", "prepare_market", "prepare_midi", "prepare_text"]
