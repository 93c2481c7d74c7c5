"""The server: its step loop and its HTTP."""
