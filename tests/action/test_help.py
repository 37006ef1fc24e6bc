def test_the_help_lists_only_the_commands_that_the_action_has(steps):
    comment = steps.triaged().verdict
    assert "`/triage minimise`" in comment
    assert "`/triage check`" not in comment
    assert "`/triage duplicates`" not in comment
