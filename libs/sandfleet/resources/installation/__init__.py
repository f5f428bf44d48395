"""What an installation puts into a cluster: CRDs and admission policies."""
