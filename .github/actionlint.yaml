paths:
  examples/workflow.yml:
    # A limit in the caller would also bind the clock's job `cache`. The called workflow limits its other jobs.
    ignore: [has no explicit cache access limit]
