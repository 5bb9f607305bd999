"""The exercises' checkers, one module a lesson. All of them run on the simulator."""
