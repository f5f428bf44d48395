# Stands in for node:24-slim as the NODE of the sandbox images.
FROM localhost/debian:1
COPY --from=nodejs / /usr/local
