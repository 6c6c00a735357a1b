"""numdnn against its peers. Run `python -m benchmarks --help` in the root of a clone."""
