"""How well the agents learn: the scripts behind the manual's tables, and their stored runs."""
