"""The archives that owners upload for their template builds. They are stored, and never unpacked."""
