"""Proves that a command resumes exactly: runs it unbroken and broken, in scratch folders, and compares."""
