"""The Python API: one function per command, which imports heavy libraries only when it runs."""
