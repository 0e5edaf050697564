"""How small a residual must be, for its number of random directions, to rule out a wrong entry.

Errors in several entries can cancel, but only by chance. Each bound leaves the likeliest pattern, at 3 times the
tolerance, a small share of one chance in a million. From three directions on, no single wrong entry can pass at all.
"""

BOUNDS = {1: 1e-8, 2: 0.0015, 3: 0.014, 4: 0.06, 6: 0.25, 8: 0.6}  # by the number of directions, in tolerances
MOST_DIRECTIONS = max(BOUNDS)
LOOSEST = BOUNDS[MOST_DIRECTIONS]
