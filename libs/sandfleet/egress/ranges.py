"""The addresses that no sandbox reaches, unless the administrator opens them."""

# Private, shared (RFC 6598), loopback and link-local ranges, what is not unicast, and Azure's host agent.
NOT_THE_INTERNET = (
    *("0.0.0.0/8", "10.0.0.0/8", "100.64.0.0/10", "127.0.0.0/8", "168.63.129.16/32", "169.254.0.0/16"),
    *("172.16.0.0/12", "192.0.0.0/24", "192.168.0.0/16", "198.18.0.0/15", "224.0.0.0/3"),
)
