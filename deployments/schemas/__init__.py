"""The bodies of requests, and what each asks of a replica."""
