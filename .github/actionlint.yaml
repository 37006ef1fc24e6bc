paths:
  examples/workflow.yml:
    # A limit in the caller would also bind the clock's job `cache`. The called workflow limits its other jobs.
    ignore: [has no explicit cache access limit]
  .github/workflows/triage.yml:
    # The fork in `make lint` knows these. The original actionlint, at 1.7.12, is older than they are.
    ignore:
      - unexpected key "(cache-mode|queue)"
      - property "workflow_(repository|sha)" is not defined in object type \{check_run_id
