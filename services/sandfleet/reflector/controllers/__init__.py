"""The reconcilers: one for each kind, and those of namespaces, offloadings, virtual Nodes and storage."""
