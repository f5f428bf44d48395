"""The fields of our kinds, from which their CRDs are generated."""
