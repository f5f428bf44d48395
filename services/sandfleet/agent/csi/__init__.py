"""Volume mounts. gRPC is imported only by the process that calls a driver."""
