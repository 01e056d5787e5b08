"""The shape of a chain graph, which GraphMERT and its data share. Leaf j of root i is slot 128 + 7 i + j."""

ROOTS = 128
LEAVES = 7
#: The longest span of masked roots.
SPAN = 7
#: How many tails are ranked. A tail further down counts as not found.
RANKED = 10
