"""The bridge to PyTorch: one operator that runs a JAX function, with a rule for each transform.

`decorators.py`, `loading.py`, `programs.py` and `steps.py` do not import PyTorch. The other files
do, and `loading.py` imports them once the user has imported it.
"""
