"""The name server of a closed sandbox, and the resolver that it shares with the proxy."""
