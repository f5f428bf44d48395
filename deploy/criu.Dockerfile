# Adds CRIU to a sandbox image, for a pool with agent.criu. See docs/how-to/pause-with-criu.md.
#   docker build --file deploy/criu.Dockerfile --build-arg IMAGE=sandfleet-interpreter --tag sandfleet-criu .
ARG IMAGE=sandfleet-sandbox
# CRIU must be 4.2.1 or newer, which no earlier Debian has.
ARG FORKY=debian:forky-slim

# With every library that it loads, libc included, so that it runs whatever the image has or installs.
FROM ${FORKY} AS criu
RUN apt-get update && mkdir -p /packages/partial /opt/criu \
    && apt-get install --yes --download-only --no-install-recommends \
        -o Dir::State::status=/dev/null -o Dir::Cache::archives=/packages criu \
    && for package in /packages/*.deb; do dpkg-deb --extract "$package" /unpacked; done \
    && cp -P /unpacked/usr/sbin/criu /unpacked/usr/lib/*-linux-gnu/*.so* /opt/criu \
    && cp -R /unpacked/usr/share/doc /opt/criu \
    && printf '#!/bin/sh\nexec %s --library-path /opt/criu /opt/criu/criu "$@"\n' /opt/criu/ld-linux* > /criu \
    && chmod 755 /criu

FROM ${IMAGE} AS preload
USER 0
COPY deploy/criu/no_io_uring.c /tmp/
RUN mkdir /preload && cc -O2 -shared -fPIC -o /preload/no_io_uring.so /tmp/no_io_uring.c \
    && echo /opt/criu/no_io_uring.so > /preload/ld.so.preload

FROM ${IMAGE}
COPY --from=criu /opt/criu /opt/criu
COPY --from=criu /criu /usr/local/sbin/criu
COPY --from=preload /preload/no_io_uring.so /opt/criu/
COPY --from=preload /preload/ld.so.preload /etc/
