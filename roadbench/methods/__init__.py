"""The built-in methods. They are loaded by entry point, like any plugin."""
