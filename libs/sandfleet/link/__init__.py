"""The protocol between a connector and a connector-server: CONNECT streams of HTTP/2 over mutual TLS."""
