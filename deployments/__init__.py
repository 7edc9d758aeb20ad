"""Degas on Ray Serve: the gateway, the replicas and the command line."""
