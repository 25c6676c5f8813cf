"""What runs beside an env in another Python. It needs Python 3.7, the standard library and NumPy, and no more."""
