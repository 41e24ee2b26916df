"""modalign beside its peers, timed in turn in one run. Start it with `make bench`."""
