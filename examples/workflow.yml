name: Triage
on:
  issues: {types: [opened, edited, reopened, labeled]}
  issue_comment:
  schedule: [cron: "17 3 * * *"]
permissions: {contents: read, issues: write}
jobs:
  triage:
    uses: OWNER/compile-triage/.github/workflows/triage.yml@COMMIT
