"""The one solver behind every public function. `docs/architecture.md` follows a call through it."""
