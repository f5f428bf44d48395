# Stands in for nats:2.15.1-alpine.
FROM localhost/debian:1
COPY --from=nats-server nats-server /usr/local/bin/
COPY --from=tools bin/busybox /usr/local/bin/wget
ENTRYPOINT ["nats-server"]
