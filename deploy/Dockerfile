# One image for every service. From the repository's root:
#   docker build --file deploy/Dockerfile --tag sandfleet .
#   docker run sandfleet run gateway
# BASE may be any image with glibc and a python3 of 3.11 or newer that has the venv module.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
RUN python3 -m venv /opt/sandfleet && python3 -m venv /opt/builder
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source

# The dependencies first, so that a change to the code reuses their layer.
COPY requirements.txt requirements-build.txt ./
RUN /opt/sandfleet/bin/pip install --require-hashes --requirement requirements.txt \
    && /opt/builder/bin/pip install --require-hashes --requirement requirements-build.txt

COPY pyproject.toml README.md ./
COPY libs libs
COPY services services
# Unless `make console` has bundled it, the wheel's build does, with Node from conda-forge and libraries from npm.
COPY web web
# Compiled here, since a service cannot write bytecode, and with hashes, since a copy may change file times.
RUN /opt/builder/bin/python -m hatchling build --target wheel \
    && /opt/sandfleet/bin/pip install --no-deps --no-index dist/*.whl \
    && /opt/sandfleet/bin/python -m compileall -q -f -j 0 --invalidation-mode unchecked-hash /opt/sandfleet/lib

FROM ${BASE}
COPY --from=build /opt/sandfleet /opt/sandfleet
# A new Compose volume takes this mode, so that any user can keep snapshots in it.
RUN mkdir -m 1777 /var/lib/sandfleet
ENV PATH=/opt/sandfleet/bin:$PATH PYTHONUNBUFFERED=1 HOME=/tmp
# A number, so that Kubernetes can verify runAsNonRoot.
USER 65532:65532
ENTRYPOINT ["sandfleet"]
CMD ["--help"]
