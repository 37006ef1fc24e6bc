"""What a maintainer would do after the verdict. None of it can change the verdict."""
