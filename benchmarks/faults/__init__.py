"""Runs that meet random faults of every kind, each compared with a run that met none."""
