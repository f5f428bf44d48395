"""The operating system: users, child processes, file descriptors and resource usage."""
