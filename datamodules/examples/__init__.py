"""Reads prepared examples, and packs them into batches."""
