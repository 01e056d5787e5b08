"""The shape of a chain graph, which GraphMERT and its data share.

A chain graph is a text with triples attached. The text's tokens are its roots. Each root has a few leaves, which hold
the tails of the triples whose head includes that root. Root i has slot i, and its leaf j has slot 128 + 7 i + j.
"""

#: The most text tokens in a graph.
ROOTS = 128
#: The leaves of each root, and so the most tokens in a tail.
LEAVES = 7
#: The longest span of masked roots.
SPAN = 7
#: How many candidate tails are ranked. A true tail further down counts as not found.
RANKED = 10
