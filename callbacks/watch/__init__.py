"""What the callbacks that show a run have in common."""
