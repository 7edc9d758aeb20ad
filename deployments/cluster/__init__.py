"""What is settled before an application is handed to a Ray cluster."""
