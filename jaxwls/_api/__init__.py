"""One file for each public function or result: its signature, docstring and jitted entry."""
