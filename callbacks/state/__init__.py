"""Saves and restores what training changes in a project and Lightning leaves out of a checkpoint."""
