"""Whole blocks of a model as torch modules."""
