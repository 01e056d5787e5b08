"""The other processes of a run: its ranks, its loader workers, and the locks between them."""
