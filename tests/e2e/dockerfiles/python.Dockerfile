# Stands in for python:3.12-slim as the BASE of our Dockerfiles.
FROM localhost/debian:1
RUN apt-get update && apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv
