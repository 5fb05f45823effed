"""The implementation. Imports run one way: tests/package/test_imports.py gives the order."""
