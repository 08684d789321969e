"""What embedding layers do in any framework."""
