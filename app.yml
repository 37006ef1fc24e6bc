# The GitHub App's manifest. `compile-triage setup` puts your address in place of these, and hands it to GitHub.
name: compile-triage
description: Reproduces torch.compile issues, finds the first bad release and verifies a workaround.
url: https://triage.example.com
hook_attributes:
  url: https://triage.example.com/webhook
public: false
default_events:
  - issues
  - issue_comment # slash commands, and the author's answers
  - repository # renamed, or made private
default_permissions:
  issues: write # the comment, reactions and labels, and closing where a repository asks for it
  pull_requests: write # the answer to /triage check
  contents: read # .github/compile-triage.yml, and the commits whose tests are run
  metadata: read # a commenter's role; GitHub gives this to every App
