"""Turns a command line, or a call with the same options, into a prepare, fit, validate, test or predict."""
