"""The other processes of a run: its ranks and its loader workers."""
