"""On the path of each Python that a script starts."""
