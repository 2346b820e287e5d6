"""Arrays to transitions: the roles of columns, the order of rows and the ends of episodes."""
