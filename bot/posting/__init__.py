"""What the App says on an issue, round and beside the verdict. Pure."""
