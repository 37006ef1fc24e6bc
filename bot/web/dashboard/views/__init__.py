"""What the pages show, read from the database. Each view is its page's JSON too."""
