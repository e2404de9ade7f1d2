"""Side-by-side timings of lit_moe and its peers. Run them with `make bench`."""
