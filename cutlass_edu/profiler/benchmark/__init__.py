"""The benchmark: our speed over cuBLAS's and other peers', on a fixed suite, against targets."""
