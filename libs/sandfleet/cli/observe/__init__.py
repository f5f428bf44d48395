"""The commands that show how an installation is doing: status, tail and doctor."""
