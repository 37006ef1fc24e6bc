"""From a job to findings: pure logic over a bench that runs trials."""
