"""The checks of an evaluation. Each is one module, registered in `evaluation/catalog.py`."""
