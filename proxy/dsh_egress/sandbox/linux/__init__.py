"""Confinement on Linux: namespaces, with no root and no helper program."""
