"""Uploads a run to a store, and pulls it back. ``core/stores`` has the stores."""
