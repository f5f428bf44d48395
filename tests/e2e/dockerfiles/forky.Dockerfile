# Stands in for debian:forky-slim, from which a build only downloads packages.
FROM localhost/debian:1
RUN echo 'deb [trusted=yes] copy:/offline/forky ./' > /etc/apt/sources.list
