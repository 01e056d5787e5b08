"""Tokenizes chats and text as examples for a pretrained model."""

from .dataset import prepare_chats

__all__ = ["prepare_chats"]
