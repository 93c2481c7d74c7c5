"""Where stored pickles of the first release look for their class."""

from turnout._weights.weight import Weight as Weight
