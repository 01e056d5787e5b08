"""Takes over a user's loaders, so that a resumed run goes on with the next batch."""
