"""The extract verb: it turns text or source code into a graph of triples."""
