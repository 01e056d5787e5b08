"""Uploads a run to the Hub, and pulls it back."""
