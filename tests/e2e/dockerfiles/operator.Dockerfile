# kubectl plays somebody's operator.
FROM localhost/debian:1
COPY --from=kubectl kubectl /usr/local/bin/
ENV HOME=/tmp
USER 65532
ENTRYPOINT ["kubectl"]
