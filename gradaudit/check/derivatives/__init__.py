"""The analytic side: what reverse and forward mode say, and what else they owe."""
