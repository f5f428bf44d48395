"""The parts of a template's build that need more than a command."""
