"""Turns tables of price bars into monthly shards."""

from .shards import prepare_market

__all__ = ["prepare_market"]
