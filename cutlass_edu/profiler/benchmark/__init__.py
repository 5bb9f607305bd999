"""The benchmark: our speed over cuBLAS's and other peers', on fixed and random shapes."""
