"""The rules that the App and the Action share. None of them touches the database."""
