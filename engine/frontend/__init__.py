"""What stands between a caller and the loop, for `LLM` and the server alike. No torch.

In:  Call -> InputProcessor -> Request
Out: Results -> OutputProcessor -> Delta
"""
