FROM scratch
COPY --from=tools usr/bin/catatonit /pause
ENTRYPOINT ["/pause", "-P"]
