# The stock images, which docs/reference/stock-images.md describes. From the repository's root:
#   docker build --file deploy/sandbox.Dockerfile --tag sandfleet-sandbox .
#   docker build --file deploy/sandbox.Dockerfile --tag sandfleet-interpreter --target interpreter .
# BASE may be any image with apt, glibc 2.34 or newer, and a python3 of 3.11 or newer that has the venv module.
ARG BASE=python:3.12-slim
# NODE may be any image that has Node 22.13 or newer, and npm, in /usr/local.
ARG NODE=node:24-slim

FROM ${BASE} AS agent
RUN apt-get update && apt-get install --yes --no-install-recommends patchelf
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# The dependencies first, so that a change to the code reuses their layer. /opt/light has no extras.
COPY deploy/requirements-agent.txt deploy/requirements-agent-extras.txt ./
RUN python3 -m venv /opt/light \
    && /opt/light/bin/pip install --no-compile --require-hashes --requirement requirements-agent.txt \
    && python3 -m venv --without-pip /opt/agent \
    && /opt/light/bin/pip --python /opt/agent/bin/python install --no-compile --require-hashes \
        --requirement requirements-agent.txt --requirement requirements-agent-extras.txt \
    && python3 -m compileall -q -f -j 0 --invalidation-mode checked-hash /opt/agent/lib

# Of Sandfleet, the agent alone.
COPY libs/sandfleet/bounded sandfleet/bounded
COPY libs/sandfleet/egress sandfleet/egress
COPY libs/sandfleet/envd sandfleet/envd
COPY services/sandfleet/agent sandfleet/agent
COPY deploy/bundle_agent.py ./
RUN python3 -m compileall -q --invalidation-mode checked-hash sandfleet \
    && chmod -R a+rX,go-w sandfleet \
    && cp -R sandfleet /opt/light/lib/python3*/site-packages \
    && cp -R sandfleet /opt/agent/lib/python3*/site-packages \
    && /opt/light/bin/python -P bundle_agent.py

FROM ${BASE} AS firewall
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
COPY deploy/requirements-firewall.txt ./
RUN python3 -m venv /opt/installer && python3 -m venv --without-pip /opt/sandfleet-firewall \
    && /opt/installer/bin/pip --python /opt/sandfleet-firewall/bin/python install --no-compile --require-hashes \
        --requirement requirements-firewall.txt \
    && python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash /opt/sandfleet-firewall/lib
COPY libs/sandfleet/bounded sandfleet/bounded
COPY libs/sandfleet/egress sandfleet/egress
COPY libs/sandfleet/envd sandfleet/envd
COPY services/sandfleet/firewall sandfleet/firewall
RUN python3 -m compileall -q --invalidation-mode unchecked-hash sandfleet \
    && chmod -R a+rX,go-w sandfleet \
    && cp -R sandfleet /opt/sandfleet-firewall/lib/python3*/site-packages

# Docker's Python images have no bytecode for the standard library, and the firewall cannot write any.
FROM ${BASE} AS compiled
RUN python3 -m compileall -q -j 0 -x '/(tests?|site-packages|lib2to3|idlelib)/' --invalidation-mode checked-hash \
    "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"

FROM ${NODE} AS node
# Links out of the folder, such as yarn's, would lead nowhere and stand in the way of `npm install -g`.
RUN find /usr/local/bin -lname '/*' -delete && chmod -R g=u /usr/local

# All but the agent and the firewall, which change most often and so come last in both images.
FROM compiled AS common
# The package lists stay, so that `sudo apt-get install` works without an update.
COPY deploy/sandbox/packages.txt /tmp/
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive xargs apt-get install --yes --no-install-recommends < /tmp/packages.txt \
    && apt-get clean && rm /tmp/packages.txt
# `user` owns the folders that pip and npm install into. Group 0 may write there and in the home too, since
# OpenShift runs a container as an unknown user in that group.
COPY --from=node --chown=1000:0 /usr/local /opt/node
COPY deploy/sandbox /tmp/sandbox
RUN sh /tmp/sandbox/set-up.sh && rm -r /tmp/sandbox
ENV PATH=/opt/sandfleet/bin:/opt/node/bin:$PATH:/home/user/.local/bin \
    NODE_PATH=/opt/node/lib/node_modules \
    JUPYTER_PATH=/opt/sandfleet/share/jupyter \
    LANG=C.UTF-8 \
    SANDFLEET_AGENT_SUDOERS_FILE=/etc/sudoers.d/sandfleet-user
# A number, so that Kubernetes can verify runAsNonRoot.
USER 1000:1000
WORKDIR /home/user
EXPOSE 49983
CMD ["/opt/agent/bin/python", "-I", "-m", "sandfleet.agent"]

FROM common AS interpreter
COPY deploy/requirements-interpreter.txt /usr/local/share/
USER 1000:0
RUN umask 002 \
    && pip install --no-cache-dir --disable-pip-version-check --no-compile --require-hashes \
        --requirement /usr/local/share/requirements-interpreter.txt \
    && python -m compileall -q -j 0 -x /tests/ --invalidation-mode checked-hash /opt/sandfleet/lib
USER 1000:1000
ENV SANDFLEET_AGENT_WARM_KERNEL=true
COPY --from=firewall /opt/sandfleet-firewall /opt/sandfleet-firewall
COPY --from=agent /opt/sandfleet-agent /opt/sandfleet-agent
COPY --from=agent /opt/agent /opt/agent

# Only the firewall, and what agent-runtime copies into other images, for nodes that run no stock image.
FROM compiled AS injector
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates libnftables1 \
    && apt-get clean && rm -r /var/lib/apt/lists
COPY --from=firewall /opt/sandfleet-firewall /opt/sandfleet-firewall
COPY --from=agent /opt/sandfleet-agent /opt/sandfleet-agent
USER 1000:1000

FROM common AS base
COPY --from=firewall /opt/sandfleet-firewall /opt/sandfleet-firewall
COPY --from=agent /opt/sandfleet-agent /opt/sandfleet-agent
COPY --from=agent /opt/agent /opt/agent
