"""A git repository whose commits a test makes."""

import subprocess


class GitRepository:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True)
        self.git("init", "--initial-branch=main")

    def git(self, *arguments):
        command = ["git", "-C", self.folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        done = subprocess.run([*command, *arguments], check=True, capture_output=True, text=True)
        return done.stdout.strip()

    def commit(self, files=None, subject="Change something"):
        """Write the files, given by path, and return the new commit's hash."""
        for name, text in (files or {}).items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "-m", subject)
        return self.git("rev-parse", "HEAD")
