"""Optimizers, learning-rate schedules, and the weights of a step's losses."""
