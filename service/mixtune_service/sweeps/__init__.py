"""Groups of jobs that differ in a few settings: stopping those that fall behind, and ranking them."""
