"""Thin adapters that put other libraries on Turnout."""
