"""The hot passes: `passes.py` declares them, `portable/` defines them, the rest speed them up."""
