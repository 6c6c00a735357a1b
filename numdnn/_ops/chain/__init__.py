"""A problem whose result goes straight into elementwise work. Only the graph asks for one."""
