"""A claim's record, its state machine and the patches of a Sandbox. Pure: no I/O and no clock."""
