"""Signal processing front ends, in NumPy."""
