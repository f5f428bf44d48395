# Debian's least system, with no Python. Its apt asks the node, and its pip reads the folder that each build mounts.
FROM scratch
COPY --from=debian / /
RUN echo 'deb [trusted=yes] http://10.244.0.1:8000/debs ./' > /etc/apt/sources.list \
    && printf '[global]\nno-index = true\nfind-links = /offline/wheels\n' > /etc/pip.conf \
    && printf '#!/bin/sh\nexit 101\n' > /usr/sbin/policy-rc.d && chmod +x /usr/sbin/policy-rc.d \
    && echo force-unsafe-io > /etc/dpkg/dpkg.cfg.d/unsafe-io
ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["bash"]
