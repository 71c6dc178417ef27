"""Turns a JSON schema into one that llguidance takes, and names what that leaves out.

`document` reads and measures it, `flatten` copies what constrains, and `fit` tries each keyword,
with `equivalents` and `overlap` for those that llguidance lacks.
"""
