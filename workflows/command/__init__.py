"""Turns a command line into a fit, validate, test or predict."""
