"""What leans on private parts of Ray. Check each file when its version changes."""
