"""The bubble benchmark."""
