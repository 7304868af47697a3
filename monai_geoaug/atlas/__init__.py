"""Templates of a cohort, and where each of its scans lies in them."""
