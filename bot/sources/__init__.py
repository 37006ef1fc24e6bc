"""Every SOURCE of the command line: a file, `-`, an issue's URL or `owner/repo#123`."""

from bot.sources.loading import load_issue, load_issue_lines, load_script

__all__ = ["load_issue", "load_issue_lines", "load_script"]
