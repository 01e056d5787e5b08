"""``litrig fit --restarts N``: the command becomes an agent, which runs the ranks and starts them again."""
