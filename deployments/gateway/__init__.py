"""The HTTP side: keys, admission and failover, behind the routes of each dialect."""
