"""What `degas serve` runs on one machine: a supervisor, and a private Ray cluster in a session of its own."""
