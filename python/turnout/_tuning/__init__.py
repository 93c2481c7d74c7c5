"""Tuning files, and the kernels that they choose."""

from turnout._tuning import file

# Where stored pickles of the first release's tuned experts look for their classes.
Tuning, Shape, Setting, Ladder = file.Tuning, file.Shape, file.Environment, file.LayerTimes
