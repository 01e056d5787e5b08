"""What a fit does about exceptions, hangs and losses that go wrong."""
