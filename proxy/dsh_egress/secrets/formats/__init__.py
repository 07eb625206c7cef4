"""A reader for each tool's own file format. Each takes the text and a `Findings`, and returns the command's copy.

A copy has no comments, since old tokens are often left in them.
"""
