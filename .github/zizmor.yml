rules:
  # GitHub refuses a bare `$/`, and the action is at the repository's root.
  self-repository:
    ignore: [triage.yml]
  # The image is the caller's to choose and to pin.
  unpinned-images:
    ignore: [triage.yml]
  # Slash commands need `issue_comment`. No job checks out anything but compile-triage itself.
  dangerous-triggers:
    ignore: [workflow.yml]
  # The example has a placeholder for the commit.
  unpinned-uses:
    ignore: [workflow.yml]
