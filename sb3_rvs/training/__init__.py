"""The offline base algorithm, the update engine and saving."""
