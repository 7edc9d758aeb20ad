"""The HTTP side: validation, errors, and replies in the shapes of the OpenAI API."""
