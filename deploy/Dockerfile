# A runner. This file has never been built: see docs/runner.md#containers. From the top of a clone:
#   docker build --file deploy/Dockerfile --tag compile-triage-runner .
# AOTInductor on a GPU needs the CUDA toolkit: add --build-arg BASE=nvidia/cuda:12.8.1-devel-ubuntu24.04
ARG BASE=debian:12-slim
FROM ${BASE}

RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        bubblewrap ca-certificates g++ git libseccomp2 python3-dev python3-venv tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml README.md requirements.lock /source/
COPY bot /source/bot
COPY workers /source/workers
COPY repro_templates /source/repro_templates
RUN python3 -m venv /opt/compile-triage \
    && /opt/compile-triage/bin/pip install --no-cache-dir --constraint /source/requirements.lock /source \
    && ln -s /opt/compile-triage/bin/compile-triage /usr/local/bin/compile-triage \
    && rm -r /source

# NVIDIA's container toolkit reads this, and then mounts libcuda and nvidia-smi.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
VOLUME /var/cache/compile-triage

# The runner stays root, so that it can run scripts under other accounts.
ENTRYPOINT ["tini", "--", "compile-triage"]
CMD ["worker"]
