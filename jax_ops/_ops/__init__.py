"""The public functions, each with the operators that only it uses."""
