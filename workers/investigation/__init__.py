"""From a job to findings: pure logic over an executor that runs trials."""
