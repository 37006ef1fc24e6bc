"""A fresh process for one trial."""

from repro_templates.harness.trial import answer_request

answer_request()
