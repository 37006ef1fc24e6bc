"""Does the work after a verdict: finds the cause and the commit, tries pull requests, minimises scripts."""
