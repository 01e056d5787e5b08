"""Builds the Trainer, with the rig attached."""
