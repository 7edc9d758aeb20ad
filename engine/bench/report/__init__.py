"""`degas bench report`: all that is worth knowing about a card, in one file and ten minutes."""
