"""The CPU's executor: each thread trains whole clients, by a program of compiled kernels."""
