"""What stands between a caller and the loop. No torch."""
