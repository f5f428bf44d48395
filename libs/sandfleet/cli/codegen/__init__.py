"""The build tool behind `make schemas`. It is no part of the `sandfleet` command."""
