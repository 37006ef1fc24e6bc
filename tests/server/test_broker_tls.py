"""A broker at rediss:// must show a certificate that is trusted, and is for its name."""

import subprocess

import pytest
import redis
from kombu.exceptions import OperationalError

from testkit.processes import free_port, wait_until
from workers.broker import CONTROL_QUEUE, broker_answers, create_celery, queue_length
from workers.link import LinkSettings


@pytest.fixture
def tls_redis(processes, tmp_path):
    """Its port, and its certificate, which it signed itself for 127.0.0.1 alone."""
    port, certificate, key = free_port(), tmp_path / "certificate.pem", tmp_path / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=redis -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    options = f"--bind 127.0.0.1 --port 0 --tls-port {port} --tls-auth-clients no"
    processes.start(["redis-server", *options.split(), "--tls-cert-file", certificate, "--tls-key-file", key])
    wait_until(redis.Redis("127.0.0.1", port, ssl=True, ssl_ca_certs=certificate, retry=None).ping)
    return port, certificate


def test_a_certificate_that_is_untrusted_or_anothers_is_refused(configure, tls_redis, caplog):
    port, certificate = tls_redis
    for url in (
        f"rediss://:hunter2@127.0.0.1:{port}/0",
        f"rediss://127.0.0.1:{port}/0?ssl_ciphers=HIGH",
        f"rediss://localhost:{port}/0?ssl_ca_certs={certificate}",
    ):
        configure(BROKER_URL=url)
        caplog.clear()
        settings = LinkSettings.load()
        assert not broker_answers(settings)
        assert "CERTIFICATE_VERIFY_FAILED" in caplog.text and "hunter2" not in caplog.text
        with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
            queue_length(create_celery(settings), CONTROL_QUEUE)


def test_health_follows_the_trust_in_the_certificate(make_bot, tls_redis):
    port, certificate = tls_redis
    url = f"rediss://127.0.0.1:{port}/0"
    assert make_bot(BROKER_URL=url).http.get("/healthz").json["broker"] == "down"
    assert (
        make_bot(BROKER_URL=f"{url}?ssl_ca_certs={certificate}").http.get("/healthz").json["broker"] == "ok"
    )
    (celery := create_celery(LinkSettings.load())).send_task("recover", queue=CONTROL_QUEUE)
    assert queue_length(celery, CONTROL_QUEUE) == 1
