"""The files of a run folder, and how to read them."""
