# Stands in for the official image: Debian's server, with that image's user, variables and folders.
FROM localhost/debian:1
RUN groupadd --gid 999 postgres && useradd --uid 999 --gid 999 postgres \
    && mkdir -p /etc/postgresql-common && echo 'create_main_cluster = false' > /etc/postgresql-common/createcluster.conf \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends postgresql \
    && ln -s /usr/lib/postgresql/*/bin/* /usr/local/bin \
    && install -d -o postgres -g postgres /var/lib/postgresql/data
COPY postgres.sh /
ENV PGDATA=/var/lib/postgresql/data
USER 999:999
ENTRYPOINT ["bash", "/postgres.sh"]
