"""`degas bench serve`: load on any OpenAI-compatible server."""
