"""Lists the releases that exist, and builds and caches the environments in which trials run."""
