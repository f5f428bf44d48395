# A sandbox with the agent, Python, bash, git and the user `user`. It also holds the agent that the runtime
# agent-runtime copies into other images. From the repository's root:
#   docker build --file deploy/sandbox.Dockerfile --tag sandfleet-sandbox .
# BASE may be any image with apt, glibc 2.34 or newer, and a python3 of 3.11 or newer that has the venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN apt-get update && apt-get install --yes --no-install-recommends patchelf
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# The dependencies first, so that a change to the code reuses their layer. /opt/light has no extras.
COPY deploy/requirements-agent.txt deploy/requirements-agent-extras.txt ./
RUN python3 -m venv /opt/light \
    && /opt/light/bin/pip install --no-compile --require-hashes --requirement requirements-agent.txt \
    && python3 -m venv /opt/sandfleet \
    && /opt/sandfleet/bin/pip install --no-compile --require-hashes \
        --requirement requirements-agent.txt --requirement requirements-agent-extras.txt \
    && /opt/sandfleet/bin/python -m compileall -q -f -j 0 --invalidation-mode checked-hash /opt/sandfleet/lib

# Of Sandfleet, the agent alone.
COPY libs/sandfleet/bounded sandfleet/bounded
COPY libs/sandfleet/envd sandfleet/envd
COPY services/sandfleet/agent sandfleet/agent
COPY deploy/bundle_agent.py ./
RUN python3 -m compileall -q --invalidation-mode checked-hash sandfleet \
    && chmod -R a+rX sandfleet \
    && cp -R sandfleet /opt/light/lib/python3*/site-packages \
    && cp -R sandfleet /opt/sandfleet/lib/python3*/site-packages \
    && /opt/light/bin/python -P bundle_agent.py \
    && chmod -R g=u /opt/sandfleet

FROM ${BASE}
RUN apt-get update && apt-get install --yes --no-install-recommends bash ca-certificates git \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --create-home --shell /bin/bash user \
    && chgrp -R 0 /home/user && chmod -R g=u /home/user
COPY --from=build /opt/sandfleet-agent /opt/sandfleet-agent
# The user's, so that `pip install` works and cells can import what it installs. Group 0 may write here and in
# the home too, since OpenShift runs a container as an unknown user in that group.
COPY --from=build --chown=1000:0 /opt/sandfleet /opt/sandfleet
ENV PATH=/opt/sandfleet/bin:$PATH LANG=C.UTF-8
# A number, so that Kubernetes can verify runAsNonRoot.
USER 1000:1000
WORKDIR /home/user
EXPOSE 49983
CMD ["python3", "-P", "-m", "sandfleet.agent"]
