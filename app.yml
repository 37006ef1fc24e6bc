# The GitHub App's manifest. Put your own name and address in place of these; see docs/server.md.
name: compile-triage
description: Reproduces torch.compile issues, finds the first bad release and verifies a workaround.
url: https://triage.example.com
hook_attributes:
  url: https://triage.example.com/webhook
public: false
default_events:
  - issues
default_permissions:
  issues: write # the comment and the labels
  metadata: read # GitHub gives this to every App
