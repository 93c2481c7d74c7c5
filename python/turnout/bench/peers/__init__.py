"""Thin adapters over other libraries, each of which is imported only if it is installed."""
