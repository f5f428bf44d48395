"""What the services that write audit events share."""
