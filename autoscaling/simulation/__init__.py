"""`degas simulate`: traffic replayed through the real router and policy, on replicas that are only a schedule."""
