"""The nftables ruleset, and the log of the packets that it denies."""
