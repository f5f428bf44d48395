"""Takes the links of members' connectors, and carries the hub's calls over them."""
