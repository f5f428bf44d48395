"""The parts of a `Job`: reading a source and its copy, writing the copy, and reporting."""
