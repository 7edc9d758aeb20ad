"""The source of Degas's Grafana dashboards. `python -m dashboards` writes the committed files."""
